target_sources(rapt_objects PRIVATE platform.c)
