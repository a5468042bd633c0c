# Runs one nvcc command, keeps ptxas's report beside the result, and fails on the two things that
# silently cost a tensor-core kernel its speed: serialised wgmmas (C75xx) and register spills.
execute_process(COMMAND ${COMMAND} -Xptxas=-v -o ${OUTPUT}.new
                RESULT_VARIABLE failed OUTPUT_VARIABLE report ERROR_VARIABLE report)
file(WRITE ${OUTPUT}.txt "${report}")
if(failed OR report MATCHES "C75[0-9][0-9]" OR (STRICT AND report MATCHES " [1-9][0-9]* bytes spill"))
  message(FATAL_ERROR "${report}")
endif()
file(RENAME ${OUTPUT}.new ${OUTPUT})
