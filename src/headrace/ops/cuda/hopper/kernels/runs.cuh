// Finds tiles in runs of any lengths: a batch's rows, or each expert's tokens. Run r begins at starts[r].

struct Run {
    int number, start, length;  // a length of 0 means that the tiles have ended
    int tile;                   // within the run
};

// A whole warp walks the runs 32 at a time. It is asked for tiles in ascending order.
template <class Index> struct RunFinder {
    const Index *starts;
    int runs;
    int first_run = 0;
    int passed = 0;  // the tiles before that run

    template <class Count> Run find(int tile, Count tiles_of) {
        int lane = threadIdx.x % 32;
        for (; first_run < runs; first_run += 32) {
            int start = starts[min(first_run + lane, runs)];
            int length = starts[min(first_run + lane + 1, runs)] - start;
            int own = length ? tiles_of(start, length) : 0, end = own;
#pragma unroll
            for (int step = 1; step < 32; step *= 2) {
                int before = __shfl_up_sync(ALL_LANES, end, step);
                if (lane >= step) end += before;
            }
            if (u32 later = __ballot_sync(ALL_LANES, passed + end > tile)) {
                int owner = __ffs(later) - 1;
                auto of_owner = [&](int value) { return __shfl_sync(ALL_LANES, value, owner); };
                return {first_run + owner, of_owner(start), of_owner(length), tile - passed - of_owner(end - own)};
            }
            passed += __shfl_sync(ALL_LANES, end, 31);
        }
        return {};
    }
};
