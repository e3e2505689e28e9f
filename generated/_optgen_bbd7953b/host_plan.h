// ---- From tensors to the kernels' tables

struct Member : Subject {
    void* param;
    const void *grad, *ids, *inputs[INPUT_NAMES.size() + 1];
    i64 group, id_count, id_bytes;  // `id_bytes` is 0 for a dense gradient
    const void *offsets, *weights;
    i64 bag_count;  // 0 unless the gradient is pooled
    const Held* states;
    i64 state_count;
    // What the plan was made for. A tensor has no variant until it first has a gradient.
    const Variant* variant;
    Choice choice;
    i64 capacity, planned_id_bytes;

    bool overlaps(const void* other, i64 bytes) const { return other && u64(other) < u64(param) + numel * PARAM_BYTES && u64(param) < u64(other) + bytes; }

    int set_grad(const void* values, const void* new_ids, i64 size, i64 count) {
        if (u64(values) % GRAD_BYTES) return fail(BAD_ARGUMENT, "the gradient of tensor %lld is misaligned", index);
        // Bags may hold just one row of values for all their ids.
        if (overlaps(values, (size ? min(count, 1) * slice() : numel) * GRAD_BYTES)) return fail(BAD_ARGUMENT, "the gradient of tensor %lld lies in its param", index);
        return grad = values, ids = new_ids, id_bytes = size, id_count = count, offsets = weights = nullptr, bag_count = 0, 0;
    }

    i64 table_rows() const { return ndim ? shape[0] : 1; }
    i64 slice() const {
        i64 size = 1;
        for (i64 axis = 1; axis < ndim; ++axis) size *= shape[axis];
        return size;
    }

    Geometry geometry(const Variant& each) const {
        if (each.access == DENSE) return geometry_of(each.walk, choice.batch, choice.rows, choice.columns);
        return geometry_of(each.walk, 1, each.access == SCATTERED ? table_rows() : capacity, slice());
    }

    // Finds the first variant that fits, since a branch's are listed from the most special to the most general.
    const Variant* variant_for(const Choice& view, bool is_sparse) const {
        for (const Variant& each : VARIANTS) {
            if (each.branch != view.branch || (each.access != DENSE) != is_sparse) continue;
            if (each.has_blocks && !fits_blocks(view.is_tiled, slice(), view.columns)) continue;
            if (each.is_collapsed && !(view.ndim > 2 && view.rows == 1 && view.columns == 1)) continue;
            const Walk& walk = each.walk;
            if (walk.chunk_level == ELEMENT) return &each;
            if (walk.chunk_level == (is_sparse ? chunk_level_for(each.access, walk.folds_columns, 1, each.access == SCATTERED ? table_rows() : 1, slice())
                                               : chunk_level_for(DENSE, walk.folds_columns, view.batch, view.rows, view.columns))) return &each;
        }
        return nullptr;
    }
};

inline const Held* find_state(const Held* states, i64 count, const char* name) {
    for (i64 index = 0; index < count; ++index) if (!strcmp(states[index].name, name)) return states + index;
    return nullptr;
}

// Hands out consecutive pieces of one allocation. From a null base it only measures.
struct Cursor {
    void* base;
    i64 size = 0;

    template <class T> T* take(i64 count, i64 alignment = 16) {
        const i64 start = ceil_div(size, alignment) * alignment;
        size = start + count * i64(sizeof(T));
        return (T*)(u64(base) + start);
    }
};

// One variant's work on one tensor.
struct Row {
    const Member* member;
    const Variant* variant;
    i64 chunks[MATRIX + 1];
};

// The device's block starts with the hypers, the arrays and the table, of which the host has a copy. Scratch follows.
struct Plan {
    Row* rows;
    Tensor* table;
    Launch* launches;
    i64 row_count, launch_count, elements, chunks[MATRIX + 1];

    static i64 most_launches(i64 rows) { return STAGES.size() + (END_REREADING - FIRST_REREADING) * rows + 20; }  // The sort has at most 16.

    // Each variant's rows lie together, in the order in which opt.step has them, so that sums over the model match.
    void list_rows(const Member* members, i64 count) {
        bool is_listed[VARIANTS.size()] = {};
        const auto prelude_of = [](const Variant* each) { return each && each->prelude >= 0 ? VARIANTS.begin() + each->prelude : nullptr; };
        row_count = 0;
        for (const Member* first = members; first < members + count; ++first)
            for (const Variant* variant : {prelude_of(first->variant), first->variant}) {
                if (!variant || is_listed[variant - VARIANTS.begin()]) continue;
                is_listed[variant - VARIANTS.begin()] = true;
                for (const Member* member = first; member < members + count; ++member)
                    if (member->variant == variant || prelude_of(member->variant) == variant) rows[row_count++] = {member, variant, {}};
            }
    }

    void fill_table(Step& step, Cursor& scratch) {
        elements = 0, memset(chunks, 0, sizeof chunks);
        for (i64 index = 0; index < row_count; ++index) fill_row(rows[index], table[index] = {}, scratch);
        step.tensor_count = row_count;
        step.model_values = scratch.take<double>(MODEL_VALUES);
        step.owners = scratch.take<int>(OPTGEN_CUDA ? chunks[ELEMENT] : 0);
    }

    void fill_row(Row& row, Tensor& tensor, Cursor& scratch) {
        const Member& member = *row.member;
        const Variant& variant = *row.variant;
        const Geometry geometry = member.geometry(variant);
        tensor.variant = row.variant - VARIANTS.begin(), tensor.group = member.group;
        tensor.batch = geometry.batch, tensor.rows = geometry.rows, tensor.columns = geometry.columns;
        tensor.tile_rows = geometry.tile_rows, tensor.tile_columns = geometry.tile_columns, tensor.tiles_per_chunk = geometry.tiles_per_chunk;
        tensor.row_tiles = geometry.row_tiles, tensor.column_tiles = geometry.column_tiles;
        elements += geometry.batch * geometry.rows * geometry.columns;
        for (const Level level : {ELEMENT, ROW, COLUMN, MATRIX}) {
            tensor.teams[level] = geometry.team(level == ELEMENT ? TENSOR : level);
            tensor.first_chunk[level] = chunks[level];
            chunks[level] += row.chunks[level] = geometry.chunks(level);
        }
        void** operand = tensor.operands;
        for (const int state : variant.operands)
            *operand++ = state < 0 ? member.param : find_state(member.states, member.state_count, STATES.begin()[state].name)->data;
        double* fact = tensor.facts;
        for (const Fact wanted : variant.facts) *fact++ = member[wanted];
        int slot = 0;
        for (const Scratch& each : variant.buffers) {
            tensor.parts[slot] = geometry.parts(each.source, each.level);
            tensor.buffers[slot] = scratch.take<char>(tensor.parts[slot] * geometry.items(each.level) * each.item_bytes), ++slot;
        }
#if OPTGEN_SPARSE
        if (variant.access == DENSE) return;
        const SortBytes bytes = sort_bytes(OPTGEN_CUDA, variant.access, member.capacity, member.table_rows(), geometry.columns * REAL_BYTES);
        tensor.id_bytes = member.planned_id_bytes, tensor.table_rows = member.table_rows();
        for (const int half : {0, 1}) tensor.keys[half] = scratch.take<u32>(bytes.keys / 4), tensor.order[half] = scratch.take<u32>(bytes.order / 4);
        tensor.sources = scratch.take<u32>(bytes.sources / 4);
        tensor.counts = scratch.take<u32>(bytes.counts / 4), tensor.sums = scratch.take<char>(bytes.sums);
        tensor.directory = bytes.directory ? scratch.take<u32>(bytes.directory / 4) : nullptr;
#endif
    }

    // Drops rows from both ends of the range until the test holds for the first and the last.
    template <class Test> void narrow_rows(i64& first, i64& end, Test test) const {
        while (first < end && !test(first)) ++first;
        while (end > first && !test(end - 1)) --end;
    }

    void list_launches() {
        launch_count = 0;
#if OPTGEN_SPARSE
        i64 first = 0, end = row_count;
        narrow_rows(first, end, [&](i64 index) { return rows[index].variant->access != DENSE; });
        i64 capacity = 0, table_rows = 0, columns = 0;
        Access access = REPEATED;  // the access of the table that needs the most preparation
        for (const Row* row = rows + first; row < rows + end; ++row) {
            if (row->variant->access == DENSE) continue;
            capacity = max(capacity, row->member->capacity), table_rows = max(table_rows, row->member->table_rows());
            columns = max(columns, row->member->slice()), access = Access(min(access, row->variant->access));
        }
        const auto add = [&](SortLaunch each) {
            launches[launch_count++] = {i64(Device::sort_kernel(each.kernel)), first, (end - first) * each.blocks, {each.blocks, each.second, each.third}};
        };
        if (capacity) sort_launches(OPTGEN_CUDA, capacity, table_rows, add);
        if (access != REPEATED) merge_launches(OPTGEN_CUDA, capacity, columns, sort_bytes(OPTGEN_CUDA, access, capacity, table_rows, 0).directory, add);
#endif
        list_stages(0, FIRST_REREADING, 0, row_count);
        for (i64 row = 0, next; row < row_count; row = next) list_stages(FIRST_REREADING, END_REREADING, row, next = end_of_group(row));
        list_stages(END_REREADING, STAGES.size(), 0, row_count);
    }

    // A CPU takes as many rows as fit its cache through the stages that reread them, before it goes on to the next.
    i64 end_of_group(i64 first) const {
        i64 end = first, used = 0;
        for (; end < row_count; ++end) {
            used += table[end].batch * table[end].rows * table[end].columns;
            if (!OPTGEN_CUDA && end > first && used > CACHED_ELEMENTS) break;
        }
        return end;
    }

    void list_stages(i64 first_stage, i64 end_stage, i64 first_row, i64 end_row) {
        for (const Stage* stage = STAGES.begin() + first_stage; stage < STAGES.begin() + end_stage; ++stage) {
            i64 first = first_row, end = end_row;
            narrow_rows(first, end, [&](i64 index) {
                for (const int variant : stage->variants) if (variant == table[index].variant) return true;
                return false;
            });
            if (stage->level == MODEL) first = 0, end = 1;
            else if (first == end) continue;
            else if (stage->blocks) first *= stage->blocks, end *= stage->blocks;
            else end = table[end - 1].first_chunk[stage->level] + rows[end - 1].chunks[stage->level], first = table[first].first_chunk[stage->level];
            launches[launch_count++] = {i64(stage->kernel), first, end - first, {}};
        }
    }

    void fill_arrays(const void** arrays) const {
        for (const Row* row = rows; row < rows + row_count; ++row, arrays += ARRAYS) {
            const void** slot = arrays;
            *slot++ = row->member->grad;
            for (const int input : row->variant->inputs) *slot++ = row->member->inputs[input];
#if OPTGEN_SPARSE
            const Member& member = *row->member;
            arrays[IDS] = member.ids, arrays[OFFSETS] = member.offsets, arrays[WEIGHTS] = member.weights;
            arrays[ID_COUNT] = (const void*)member.id_count, arrays[OFFSET_BYTES] = (const void*)member.id_bytes;
            arrays[BAG_COUNT] = arrays[OFFSET_COUNT] = (const void*)member.bag_count;
#endif
        }
    }
};

// optgen replaces this file only while it is unedited: ef3afbb6c9f74a9d
