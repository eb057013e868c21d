"""Empirical Bayes: the marginal likelihood as an objective, built on the joint one."""
