"""Serializers, for savers that store values themselves and for encryption."""
