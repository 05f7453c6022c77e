from django.db import models


class Visit(models.Model):
    fee = models.IntegerField()
