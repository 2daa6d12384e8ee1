from against_eager import check  # noqa: F401
