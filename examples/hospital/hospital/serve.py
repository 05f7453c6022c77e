"""Run the example until Ctrl-C: `python -m hospital.serve`."""

import argparse
import os
import time

from hospital.local.stack import Stack, run


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the example until Ctrl-C.")
    parser.add_argument(
        "--port", type=int, default=0, help="of the web server; default: a free one"
    )
    port = parser.parse_args().port
    with Stack(os.environ) as stack:
        address = stack.start_web(port)
        stack.start_worker()
        stack.client(address, "Bangkok admin")
        places = {
            f"Sign in as {user}": f"{address}/#{token}" for user, token in stack.tokens.items()
        }
        places |= {
            "Job dashboard, for the admin": f"{address}/tarry/",
            "The API's description": f"{address}/openapi.json",
            "Received mail": str(stack.standins.mailbox),
            "Received uploads": str(stack.standins.uploads),
            "Logs": str(stack.folder),
        }
        for name, place in places.items():
            print(f"{name:30}{place}")
        print(f"\nCtrl-C stops everything and deletes {stack.folder}.", flush=True)
        while True:
            stack.check()
            time.sleep(1)


if __name__ == "__main__":
    run(main)
