"""Paddle models, configured as for FastDeploy's server and run by Paddle Inference."""
