# These need a device. test_tensorrt.py runs them on the double; name the folder to use a real GPU.
collect_ignore = ["on_device"]
