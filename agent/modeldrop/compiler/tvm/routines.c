/* Operators that sort or choose, which are no loop nests. routines.py calls them. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define ROUTINE __attribute__((visibility("hidden"))) int32_t

/* The k largest of each row, or the smallest if `sign` is -1. Of equals, the earlier is first. */
ROUTINE modeldrop_top_k(const float *row, float *values, int64_t *places,
                        int32_t rows, int32_t length, int32_t k, float sign) {
    for (; rows > 0; rows--, row += length, values += k, places += k) {
        for (int32_t at = 0; at < length; at++) {
            float value = row[at];
            if (at >= k && !(sign * value > sign * values[k - 1]))
                continue;
            int32_t last = at < k ? at : k - 1, low = 0, high = last;
            while (low < high) {
                int32_t middle = low + (high - low) / 2;
                if (sign * value > sign * values[middle])
                    high = middle;
                else
                    low = middle + 1;
            }
            memmove(values + low + 1, values + low, (last - low) * sizeof *values);
            memmove(places + low + 1, places + low, (last - low) * sizeof *places);
            values[low] = value;
            places[low] = at;
        }
    }
    return 0;
}

typedef struct { float top, left, bottom, right; } Box;

static float larger(float a, float b) { return a > b ? a : b; }
static float smaller(float a, float b) { return a < b ? a : b; }
static float area(Box box) { return (box.bottom - box.top) * (box.right - box.left); }

static float overlap(Box a, Box b) {
    if (area(a) <= 0 || area(b) <= 0)
        return 0;
    float shared = larger(smaller(a.bottom, b.bottom) - larger(a.top, b.top), 0) *
                   larger(smaller(a.right, b.right) - larger(a.left, b.left), 0);
    return shared / (area(a) + area(b) - shared);
}

static int32_t first_largest(const float *values, int32_t count) {
    int32_t best = 0;
    float largest = -INFINITY;
    for (int32_t at = 0; at < count; at++)
        if (values[at] > largest)
            largest = values[best = at];
    return best;
}

/* TFLite_Detection_PostProcess.
 *
 * Boxes suppress each other within a pool. With `by_class` each class is a pool, and otherwise there
 * is one, in which a box has the score of its best class. `decoded`, `left`, `bests` and `taken` are
 * room to work in: the boxes, each pool's scores that remain, their largest, and its count so far.
 */
ROUTINE modeldrop_detect(
        const float *codes, const float *scores, const float *anchors,
        Box *out_boxes, float *out_classes, float *out_scores, float *out_count,
        Box *decoded, float *left, float *bests, float *taken,
        int32_t boxes, int32_t code_size, int32_t columns, int32_t classes, int32_t by_class,
        int32_t most, int32_t most_in_pool, int32_t labels, float least_score, float most_overlap,
        float y_scale, float x_scale, float h_scale, float w_scale) {
    int32_t pools = by_class ? classes : 1, found = 0;
    scores += columns - classes; /* past the background */
    for (int32_t box = 0; box < boxes; box++) {
        const float *code = codes + box * code_size, *anchor = anchors + box * 4;
        const float *own = scores + box * columns;
        float y = (double)code[0] / y_scale * anchor[2] + anchor[0];
        float x = (double)code[1] / x_scale * anchor[3] + anchor[1];
        float down = 0.5 * exp((double)code[2] / h_scale) * anchor[2];
        float across = 0.5 * exp((double)code[3] / w_scale) * anchor[3];
        decoded[box] = (Box){y - down, x - across, y + down, x + across};
        for (int32_t pool = 0; pool < pools; pool++) {
            float score = own[by_class ? pool : first_largest(own, classes)];
            left[pool * boxes + box] = score >= least_score ? score : -INFINITY;
        }
    }
    for (int32_t pool = 0; pool < pools; pool++) {
        bests[pool] = left[pool * boxes + first_largest(left + pool * boxes, boxes)];
        taken[pool] = 0;
    }
    memset(out_boxes, 0, most * labels * sizeof *out_boxes);
    memset(out_classes, 0, most * labels * sizeof *out_classes);
    memset(out_scores, 0, most * labels * sizeof *out_scores);
    for (; found < most; found++) {
        int32_t pool = first_largest(bests, pools);
        if (bests[pool] == -INFINITY)
            break;
        float *rivals = left + pool * boxes;
        int32_t box = first_largest(rivals, boxes);
        const float *own = scores + box * columns;
        int32_t count = by_class ? 1 : labels < classes ? labels : classes;
        int32_t first = by_class ? found : found * labels;
        int64_t ranked[count];
        ranked[0] = pool;
        out_scores[first] = own[pool];
        if (!by_class)
            modeldrop_top_k(own, out_scores + first, ranked, 1, classes, count, 1);
        for (int32_t nth = 0; nth < count; nth++) {
            out_boxes[first + nth] = decoded[box];
            out_classes[first + nth] = ranked[nth];
        }
        for (int32_t other = 0; other < boxes; other++)
            if (other == box || overlap(decoded[box], decoded[other]) > most_overlap)
                rivals[other] = -INFINITY;
        bests[pool] = ++taken[pool] < most_in_pool ? rivals[first_largest(rivals, boxes)] : -INFINITY;
    }
    *out_count = found;
    return 0;
}
