// ---- A lazy pass that reduces nothing but rows
//
// Such a pass waits on memory, so one loop goes down the rows for all of its links. Each link is LAG rows behind the one
// before it, and so finds its inputs ready. All that the links compute overlaps the fetching of the rows ahead.

// A sweep's work on one row.
template <class Link, bool IS_SWEEP = Link::LEVEL == ELEMENT> struct Turn {
    const Link link;
    const bool is_skipped;

    INLINE Turn(const Step& step, Tensor& tensor, void* const* arrays) : link{{{}, step, tensor, arrays}}, is_skipped(Link::is_skipped(step)) {}

    // The core drops prefetches that come in a long burst. So lanes go in strips, unless they keep totals.
    static constexpr int STRIP = Link::REDUCTIONS ? Link::WIDTH : 64;
    using real = typename Link::real;

    // Returns up to WIDTH lanes of a row. Their gradient is the first that the row was given.
    static INLINE Place place(const Batch& batch, i64 row, i64 column) {
        const i64 columns = columns_of<Link>(batch.tensor);
        Place at = {batch.run_key(row) * columns + column, int(minimum<i64>(columns - column, Link::WIDTH)), 1, 0, row, column};
        at.slot = batch.head(row);
        at.gradient = (const typename Link::Gradient*)batch.values + batch.run_source(row) * columns + column;
        return at;
    }

    static INLINE Place strip(Place at, int first) {
        at.index += first, at.column += first, at.count = minimum(at.count - first, STRIP);
        at.gradient = (const char*)at.gradient + first * (at.is_sum ? sizeof(real) : sizeof(typename Link::Gradient));
        if (!at.gradient) __builtin_unreachable();
        return at;
    }

    INLINE void fetch(const Place& at) const {
        typename Link::Inputs unused;
        if (Link::LOADS_NEW_ARRAYS) link.template load<true>(at, unused);
    }

    // Asks the cache for the first element of a row of the param, and of each state.
    INLINE void touch(const Batch& batch, i64 row) const {
        Place at = place(batch, row, 0);
        at.count = 1, at.gradient = batch.values;
        fetch(strip(at, 0));
    }

    // Takes `row`, and fetches `later_row`. `first_row` is the chunk's.
    INLINE void operator()(const Batch& batch, i64 first_row, i64 row, i64 later_row) const {
        const Tensor& tensor = batch.tensor;
        const i64 columns = columns_of<Link>(tensor);
        const int lanes = int(minimum<i64>(columns, Link::WIDTH));
        Totals<Link> totals;
        for (int k = 0; k < Link::REDUCTIONS; ++k) totals.reset(k, lanes);
        for (i64 column = 0; column < columns; column += Link::WIDTH) {
            Place at = place(batch, row, column), later = place(batch, later_row, column);
            if (Link::MERGES) fetch_repeats<Link>(batch, later_row, column, at.count);
            else if (Link::SUMS == TENSOR && batch.has_repeats(later_row)) later.is_sum = true, later.gradient = batch.sum<real>(later.slot) + column;
            alignas(64) real own[Link::WIDTH];
            real* const sum = sum_of<Link>(batch, at, (row - first_row) * columns + column, own);
            at.is_sum = Link::ACCESS == LAZY && batch.has_repeats(row);
            at.gradient = blend<u64, const void*>(at.is_sum, sum, at.gradient);  // Nothing could predict a branch here.
            if (Link::MERGES && at.is_sum) merge<Link>(batch, at, sum);
            for (int first = 0; first < at.count; first += STRIP) {
                fetch(strip(later, first));
                visit(link, tensor, batch.arrays, strip(at, first), totals, [](int) { return nullptr; });
            }
        }
        for (int k = 0; k < Link::REDUCTIONS; ++k) {  // The first part has the whole row's result.
            const Parts parts = parts_of(tensor, Link::reduction(k), 0, row);
            parts[0] = totals.result(k, lanes);
            for (i64 part = 1; !Link::COLUMNS && part < tensor.column_tiles; ++part) parts[part] = identity(Link::reduction(k).combine);
        }
    }
};

// A fold's work on one row.
template <class Link> struct Turn<Link, false> {
    static constexpr bool is_skipped = false;
    const Step& step;
    Tensor& tensor;

    INLINE Turn(const Step& step, Tensor& tensor, void* const*) : step(step), tensor(tensor) {}

    INLINE void touch(const Batch&, i64) const {}

    INLINE void operator()(const Batch& batch, i64, i64 row, i64 later_row) const {
        Link::fetch(tensor, batch.run_key(later_row));
        double folded[SLOTS<Link>];
        for (int k = 0; k < Link::REDUCTIONS; ++k) folded[k] = parts_of(tensor, Link::reduction(k), 0, row)[0];
        Link::compute(step, tensor, batch.arrays, {row, 0, 0, row, batch.run_key(row)}, folded);
    }
};

template <class First, class... Rest> struct Stream : Work {
    static constexpr bool IS_STREAM = true;
    static constexpr int VARIANT = First::VARIANT;
    static constexpr i64 LAG = 2, TOUCHED_ROWS = 256;
    static constexpr i64 FETCHED_BYTES = 6144;  // how many are on their way at a time; more would evict one another

    // A page that the core must look up stalls it. In a loop as tight as these, it looks up many at once.
    template <class... Turns> static INLINE void touch(const Batch& batch, i64 first, i64 end, const Turns&... turns) {
        for (i64 row = first; row < end; ++row) (turns.touch(batch, row), ...);
        if (batch.bag_count()) return;  // A pooled gradient has few pages.
        const i64 last_slot = minimum(batch.head(end), batch.head(first) + 2 * TOUCHED_ROWS);
        for (i64 slot = batch.head(first); slot < last_slot; ++slot) prefetch(batch.given<First>(slot), 1);
    }

    template <class... Turns> static INLINE void take_turns(const Batch& batch, i64 first, i64 end, const Turns... turns) {
        // `Inputs` has room for WIDTH elements of each array, one of which is the gradient.
        const i64 element_bytes = maximum<i64>(sizeof(typename First::Inputs) / First::WIDTH, 8) - 4;
        const i64 lead = 1 + FETCHED_BYTES / (element_bytes * maximum<i64>(columns_of<First>(batch.tensor), 32));
        const i64 end_fetched = minimum<i64>(end + lead, batch.runs());
        for (i64 row = first; row < end + LAG * i64(sizeof...(Rest)); ++row) {
            if ((row - first) % TOUCHED_ROWS == 0 && row + lead < end_fetched)
                touch(batch, row + lead, minimum(row + lead + TOUCHED_ROWS, end_fetched), turns...);
            i64 own = row;
            const auto take = [&](const auto& turn) {
                if (!turn.is_skipped && first <= own && own < end) turn(batch, first, own, minimum(own + lead, end_fetched - 1));
                own -= LAG;
                return !turn.is_skipped;
            };
            (void)(take(turns) && ...);
        }
    }

    // A chunk takes the whole of each band of rows that starts in it.
    FLATTENED static void run(const Step& step, Tensor& tensor, void* const* arrays, i64 chunk) {
        const Batch batch(tensor, arrays);
        const i64 across = First::COLUMNS ? 1 : tensor.column_tiles;
        const auto first_row = [&](i64 number) { return (number * tensor.tiles_per_chunk + across - 1) / across * tensor.tile_rows; };
        const i64 first = first_row(chunk), end = minimum<i64>(first_row(chunk + 1), batch.runs());
        if (first < end) take_turns(batch, first, end, Turn<First>(step, tensor, arrays), Turn<Rest>(step, tensor, arrays)...);
    }
};
