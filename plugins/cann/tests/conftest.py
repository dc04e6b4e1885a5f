# These need a device. test_cann.py runs them on the stand-in; name the folder to use real hardware.
collect_ignore = ["on_device"]
