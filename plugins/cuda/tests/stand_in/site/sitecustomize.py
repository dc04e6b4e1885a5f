from stand_in import modules

modules.watch_nvrtc()
