import uuid

from django.db import models


class Visible(models.Manager):
    def get_queryset(self):
        return super().get_queryset().exclude(name="hidden")


class Patient(models.Model):
    name = models.CharField(max_length=50)
    objects = Visible()


class Visit(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)


class Bed(models.Model):
    pk = models.CompositePrimaryKey("ward", "number")
    ward = models.CharField(max_length=10)
    number = models.IntegerField()


class Ward(models.Model):
    name = models.CharField(max_length=10)
    plan = models.FileField(blank=True)
    opened = models.DateField(null=True)


class Skill(models.Model):
    name = models.CharField(max_length=10)


class Doctor(models.Model):
    name = models.CharField(max_length=10)
    ward = models.ForeignKey(Ward, models.CASCADE, related_name="doctors")
    skills = models.ManyToManyField(Skill)
