"""The C++ of `_package_overlap`. Its search for a common element is that of `base/overlap.py`."""

APART = """
#ifndef STRIDEGUARD_APART
#define STRIDEGUARD_APART
#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>
struct StrideguardSpan { int64_t from, to; };
struct StrideguardUse {
    torch::aot_inductor::RAIIAtenTensorHandle* tensor;
    int64_t number, width;
    bool is_updated;
    StrideguardSpan program, code;  // when it is updated or, if never, when it is read
    int64_t first = 0, last = -1, dim = 0, *sizes = nullptr, *strides = nullptr;
};
using StrideguardSteps = std::map<int64_t, int64_t, std::greater<int64_t>>;  // bytes, and how often
// Whether some of these steps add up to `left`. A search that takes too long answers yes.
static bool strideguard_reach(StrideguardSteps::iterator step, StrideguardSteps::iterator end,
                              int64_t left, int64_t all, int64_t& budget) {
    if (left == 0 || --budget < 0) return true;
    if (step == end) return false;
    int64_t size = step->first, rest = all - size * step->second;
    for (int64_t n = std::min(left / size, step->second); n >= 0 && left - n * size <= rest; --n)
        if (strideguard_reach(std::next(step), end, left - n * size, rest, budget)) return true;
    return false;
}
static bool strideguard_meet(const StrideguardUse& a, const StrideguardUse& b) {
    if (a.last < a.first || b.last < b.first || a.last < b.first || b.last < a.first) return false;
    StrideguardSteps steps{{1, a.width + b.width - 2}};
    for (const StrideguardUse* use : {&a, &b})
        for (int64_t d = 0; d < use->dim; ++d)
            if (use->strides[d]) steps[use->strides[d] * use->width] += use->sizes[d] - 1;
    int64_t all = a.last - a.first + b.last - b.first, budget = 100000;
    return strideguard_reach(steps.begin(), steps.end(), b.last - a.first, all, budget);
}
static void strideguard_refuse(const StrideguardUse& updated, const StrideguardUse& other) {
    throw std::runtime_error(
        "strideguard: the package updates input " + std::to_string(updated.number) +
        " while it still needs input " + std::to_string(other.number) +
        ", and the two share memory. Pass one buffer, and slice it in the program.");
}
// Pairs that are right only for as long as neither is replaced by a copy.
using StrideguardPairs = std::vector<std::pair<StrideguardUse, StrideguardUse>>;
static void strideguard_still_in_place(const StrideguardPairs& pairs) {
    for (auto& pair : pairs)
        for (const StrideguardUse* use : {&pair.first, &pair.second}) {
            void* data;
            AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(*use->tensor, &data));
            if (reinterpret_cast<intptr_t>(data) != use->first)
                strideguard_refuse(pair.first, pair.second);
        }
}
static StrideguardPairs strideguard_apart(std::vector<StrideguardUse> uses) {
    for (auto& use : uses) {
        void* data;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(*use.tensor, &data));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(*use.tensor, &use.dim));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(*use.tensor, &use.sizes));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(*use.tensor, &use.strides));
        if (std::count(use.sizes, use.sizes + use.dim, 0)) continue;
        use.first = reinterpret_cast<intptr_t>(data);
        use.last = use.first + use.width - 1;
        for (int64_t d = 0; d < use.dim; ++d)
            use.last += (use.sizes[d] - 1) * use.strides[d] * use.width;
    }
    StrideguardPairs in_place;
    std::set<StrideguardUse*> to_copy;
    for (auto& updated : uses) {
        if (!updated.is_updated) continue;
        for (auto& other : uses) {
            if (&other == &updated || !strideguard_meet(updated, other)) continue;
            bool before = other.program.to <= updated.program.from;
            bool after =
                other.program.from > updated.program.to && other.code.from > updated.code.to;
            if (other.is_updated || !(before || after)) strideguard_refuse(updated, other);
            if (after) in_place.emplace_back(updated, other);
            else if (other.code.to >= updated.code.from) to_copy.insert(&other);
        }
    }
    for (auto* use : to_copy) {
        AtenTensorHandle copy;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_clone_preserve_strides(*use->tensor, &copy));
        *use->tensor = torch::aot_inductor::RAIIAtenTensorHandle(copy);
    }
    return in_place;
}
#endif
"""
