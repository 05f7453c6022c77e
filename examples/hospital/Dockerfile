# Built from the repository's root, by compose.yaml.
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE /tarry/
COPY src /tarry/src
COPY examples/hospital /tarry/examples/hospital
RUN pip install --no-cache-dir "/tarry[postgres,web]" /tarry/examples/hospital \
    && useradd --create-home hospital \
    && install -d -o hospital /standins
USER hospital
WORKDIR /home/hospital
