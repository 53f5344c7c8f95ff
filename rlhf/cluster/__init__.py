"""Plan, reserve, bind; and the worker groups that run on the bundles."""
