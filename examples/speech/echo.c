// Has Piper speak the phonemes in phonemes.txt, and prints what Whisper hears.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "voice.h"
#include "whisper.h"

enum { VOICE_RATE = 22050, WHISPER_RATE = 16000 };
enum { END = 50257, START, ENGLISH, TRANSCRIBE = 50359, NO_TIMESTAMPS = 50363 };  // Whisper's special tokens

static float speech[VOICE_OUTPUT_SIZE], audio[WHISPER_ANALYSE_AUDIO_SIZE], logits[WHISPER_START_LOGITS_SIZE];
static char words[END][128];

static void stop(const char *why) {
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static FILE *opened(const char *name) {
    FILE *file = fopen(name, "r");
    if (!file) stop("A file is missing. Run prepare.py first.");
    return file;
}

// Returns the number of samples.
static int64_t speak(void) {
    static int64_t phonemes[VOICE_INPUT_SIZE];
    int64_t count = 0, shape[4];
    FILE *file = opened("phonemes.txt");
    for (long long number; fscanf(file, "%lld", &number) == 1; phonemes[count++] = number)
        if (count == VOICE_INPUT_SIZE) stop("There are too many phonemes. Give a shorter sentence.");
    fclose(file);
    const float scales[] = {0.667f, 1, 0.8f};  // the noise in the sound, the slowness, and the noise in the timing
    voice_inputs inputs = {.input = phonemes, .input_lengths = &count, .scales = scales, .input_dim1 = count};
    voice_model *voice = voice_open(0);
    if (!voice || voice_run(voice, &inputs, &(voice_outputs){speech})) stop(voice_error());
    voice_output_shape(voice, shape);
    voice_close(voice);
    return shape[3];
}

static void resample(int64_t count) {
    for (int64_t place = 0; place < WHISPER_ANALYSE_AUDIO_SIZE; place++) {
        int64_t before = place * VOICE_RATE / WHISPER_RATE;
        float share = (float)(place * VOICE_RATE % WHISPER_RATE) / WHISPER_RATE;
        audio[place] = before + 1 < count ? speech[before] + share * (speech[before + 1] - speech[before]) : 0;
    }
}

static int64_t likeliest(const float *scores) {
    int64_t best = 0;
    for (int64_t token = 1; token <= END; token++)
        if (scores[token] > scores[best]) best = token;
    return best;
}

static void transcribe(void) {
    const int64_t prompt[] = {START, ENGLISH, TRANSCRIBE, NO_TIMESTAMPS};
    whisper_model *model = whisper_open(0);
    if (!model || whisper_analyse(model, &(whisper_analyse_inputs){audio}, NULL) || whisper_hear(model, NULL, NULL) ||
        whisper_start(model, &(whisper_start_inputs){prompt, .input_ids_dim1 = 4}, &(whisper_start_outputs){logits}))
        stop(whisper_error());
    // The loop also ends if the cache is full, which is an error.
    for (int64_t token = likeliest(logits + 3 * WHISPER_START_LOGITS_DIM2); token != END; token = likeliest(logits)) {
        fputs(words[token], stdout);
        if (whisper_next(model, &(whisper_next_inputs){&token}, &(whisper_next_outputs){logits})) stop(whisper_error());
    }
    puts("");
    whisper_close(model);
}

int main(void) {
    FILE *file = opened("words.txt");
    for (int token = 0; token < END && fgets(words[token], sizeof words[token], file); token++)
        words[token][strcspn(words[token], "\n")] = 0;
    fclose(file);
    resample(speak());
    transcribe();
    return 0;
}
