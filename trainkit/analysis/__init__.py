"""Measurements that preflight, the Babysitter, failure analysis and the toolbox share."""
