# Runs one nvcc command, and keeps ptxas's report beside the result. Fails on what silently costs a
# Hopper kernel its speed: serialised wgmmas (C75xx) and, if STRICT, spills of 100 bytes or more.
execute_process(COMMAND ${COMMAND} -Xptxas=-v -o ${OUTPUT}.new
                RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${OUTPUT}.txt "${report}")
if(failed OR report MATCHES "C75[0-9][0-9]" OR
   (STRICT AND report MATCHES "'hopper_.* [1-9][0-9][0-9]+ bytes spill stores"))
  message(FATAL_ERROR "${report}")
endif()
file(RENAME ${OUTPUT}.new ${OUTPUT})
