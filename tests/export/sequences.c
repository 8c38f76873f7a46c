/* Follows commands from stdin on two sequences, and prints what each call gives. */
#include <stdio.h>
#include <stdlib.h>

#include "libmodel.h"

int main(void) {
    model_model *model = model_create(2);
    model_sequence *sequences[] = {model_sequence_new(), model_sequence_new(), NULL};
    static int64_t ids[2 * model_CONTEXT];
    char command;
    long long which, count, id;
    while (scanf(" %c %lld %lld", &command, &which, &count) == 3) {
        const float *logits = NULL;
        for (long long i = 0; command == 'e' && i < count && scanf("%lld", &id) == 1; i++)
            ids[i] = id;
        int status = command == 'e'
            ? model_sequence_extend(model, sequences[which], ids, count, &logits)
            : model_sequence_truncate(sequences[which], count);
        printf("%d|%lld|", status, (long long)model_sequence_length(sequences[which]));
        for (int i = 0; logits && i < model_VOCABULARY; i++)
            printf("%.9g ", logits[i]);
        printf("%s\n", command == 'e' ? model_error(model) : "");
    }
    for (int i = 0; i < 3; i++)
        model_sequence_free(sequences[i]);
    model_destroy(model);
    return EXIT_SUCCESS;
}
