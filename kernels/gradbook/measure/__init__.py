"""The base of `lab`, `bench` and `verify`: meters, error limits, result files and the catalogue of ops."""
