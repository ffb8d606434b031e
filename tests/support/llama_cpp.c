// What llama.cpp's own programs do not print, as float32 in the file OUT:
//   runner OUT MODEL                    the ids that end a generation
//   runner OUT MODEL ID...              the logits at every position
//   runner OUT MODEL - TEXT             the one vector that an embedding model makes of it
//   runner OUT MODEL MMPROJ SIDE RGB    the embeddings of a square picture, from a file of its bytes
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"
#include "mtmd.h"

static int stops(FILE *out, const struct llama_vocab *vocabulary) {
    for (llama_token id = 0; id < llama_vocab_n_tokens(vocabulary); id++) {
        float value = id;
        if (llama_vocab_is_eog(vocabulary, id)) fwrite(&value, sizeof(float), 1, out);
    }
    return 0;
}

static struct llama_context *new_context(struct llama_model *model, bool embeds) {
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = 256;
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.embeddings = embeds;
    return llama_init_from_model(model, settings);
}

static int logits(FILE *out, struct llama_model *model, int count, char **ids) {
    struct llama_context *context = new_context(model, false);
    if (!context) return 1;
    int words = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int place = 0; place < count; place++) {
        llama_token id = atoi(ids[place]);
        if (llama_decode(context, llama_batch_get_one(&id, 1))) return 1;
        fwrite(llama_get_logits_ith(context, -1), sizeof(float), words, out);
    }
    return 0;
}

static int pooled(FILE *out, struct llama_model *model, char *text) {
    struct llama_context *context = new_context(model, true);
    const struct llama_vocab *vocabulary = llama_model_get_vocab(model);
    llama_token tokens[256];
    int count = llama_tokenize(vocabulary, text, strlen(text), tokens, 256, true, true);
    if (!context || llama_decode(context, llama_batch_get_one(tokens, count))) return 1;
    const float *vector = llama_get_embeddings_seq(context, 0);
    return !vector || !fwrite(vector, sizeof(float), llama_model_n_embd(model), out);
}

static int embeddings(FILE *out, struct llama_model *model, char *mmproj, int side, char *path) {
    struct mtmd_context_params settings = mtmd_context_params_default();
    settings.use_gpu = settings.warmup = false;
    settings.n_threads = settings.image_min_tokens = 1;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    mtmd_context *tower = mtmd_init_from_file(mmproj, model, settings);
    unsigned char *pixels = malloc(3 * side * side);
    if (!tower || !fread(pixels, 3 * side, side, fopen(path, "rb"))) return 1;

    const mtmd_bitmap *picture = mtmd_bitmap_init(side, side, pixels);
    mtmd_input_text prompt = {mtmd_default_marker(), false, true};
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    if (mtmd_tokenize(tower, chunks, &prompt, &picture, 1)) return 1;
    for (size_t number = 0; number < mtmd_input_chunks_size(chunks); number++) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, number);
        if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) continue;
        if (mtmd_encode_chunk(tower, chunk)) return 1;
        size_t values = mtmd_input_chunk_get_n_tokens(chunk) * llama_model_n_embd_inp(model);
        fwrite(mtmd_get_output_embd(tower), sizeof(float), values, out);
    }
    return 0;
}

int main(int count, char **arguments) {
    llama_backend_init();
    struct llama_model_params settings = llama_model_default_params();
    settings.n_gpu_layers = 0;
    settings.use_extra_bufts = false;
    struct llama_model *model = llama_model_load_from_file(arguments[2], settings);
    FILE *out = fopen(arguments[1], "wb");
    if (!model) return 1;
    if (count == 3) return stops(out, llama_model_get_vocab(model));
    if (arguments[3][0] == '-') return pooled(out, model, arguments[4]);
    if (isdigit(arguments[3][0])) return logits(out, model, count - 3, arguments + 3);
    return embeddings(out, model, arguments[3], atoi(arguments[4]), arguments[5]);
}
