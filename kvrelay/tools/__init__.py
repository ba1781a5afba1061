"""Tools that measure, plan and check a deployment. Nothing that serves imports them."""
