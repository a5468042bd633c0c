# Runs one nvcc command, and keeps ptxas's report beside the result. Serialised wgmmas (C75xx) and
# spills of 100 bytes or more silently cost a Hopper kernel its speed, so STRICT fails on them.
execute_process(COMMAND ${COMMAND} -Xptxas=-v -o ${OUTPUT}.new
                RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${OUTPUT}.txt "${report}")
if(failed OR (STRICT AND report MATCHES "C75[0-9][0-9]|'hopper_.* [1-9][0-9][0-9]+ bytes spill stores"))
  message(FATAL_ERROR "${report}")
elseif(report MATCHES "C75[0-9][0-9]")
  message(WARNING "${report}")
endif()
file(RENAME ${OUTPUT}.new ${OUTPUT})
