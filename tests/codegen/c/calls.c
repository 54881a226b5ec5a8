/* The example, for any libmodel.so and for several calls in one context: calls (IN.npy... OUT.npy...)... */
#define main example_main
#include "example.c"
#undef main

int main(int count, char **arguments) {
    static int64_t shapes[256][MAX_AXES];
    static model_tensor inputs[256], outputs[256];
    model_context *context = model_new();
    puts(model_instructions(context));
    for (char **end = arguments + count - 1; arguments < end;) {
        for (int n = 0; model_input(n); n++) inputs[n] = read_tensor(*++arguments, model_input(n), shapes[n]);
        model_status status = model_run(context, inputs, outputs);
        require(status == MODEL_OK, "the model failed", model_error(context));
        for (int n = 0; model_output(n); n++) write_tensor(*++arguments, model_output(n), &outputs[n]);
    }
    return 0;
}
