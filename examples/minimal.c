/* The least that a program needs: causal attention on the CPU, for 2 heads of 3 tokens. */
#include <rapt.h>
#include <stdio.h>
#include <stdlib.h>

int main(void) {
    float x[2][3][4] = {{{1, 0, 0, 0}, {0, 1, 0, 0}, {0, 0, 1, 0}}}, y[2][3][4];
    const rapt_tensor input = {x, RAPT_FLOAT32, 4, {1, 2, 3, 4}, {24, 12, 4, 1}};
    rapt_attention_args args = {sizeof args, .q = input,   .k = input,
                                .v = input,  .out = input, .causal = RAPT_CAUSAL_TOP_LEFT};
    args.out.data = y;
    rapt_status status = rapt_attention_workspace(&args, &args.workspace_bytes);
    args.workspace = malloc(args.workspace_bytes);
    if (!status) status = rapt_attention(&args);
    free(args.workspace);
    if (status) return fprintf(stderr, "%s\n", rapt_last_error());
    printf("token 1 takes %.3f of token 0 and %.3f of itself\n", y[0][1][0], y[0][1][1]);
    return 0;
}
