target_sources(rapt_objects PRIVATE absent.c)
