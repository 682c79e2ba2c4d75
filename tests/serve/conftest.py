import importlib.util

# So that a GPU machine without the client can still collect the other tests.
collect_ignore_glob = [] if importlib.util.find_spec("openai") else ["test_server*.py"]
