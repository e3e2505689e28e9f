// ---- The optimizer behind a handle. It needs no part of the C++ library that would have to be linked, and never throws.

struct Optimizer {
    Options options;
    Device device;
    Member* members;
    Held* states;  // the model's, then each tensor's
    u64* fills;    // the first value of each state, as eight bytes
    i64 member_count, group_count, state_count, block_bytes;
    void *state_memory, *block;
    double* hypers;  // the host's copy of the block starts here
    const void** arrays;
    double* reported;  // room for a report's value from each row
    Step step;
    Plan plan;
    bool is_planned, has_outcome;

    i64 most_rows() const { return member_count * (1 + OPTGEN_SPARSE); }

    // Places the host's arrays after this struct.
    void lay_out(Cursor& memory) {
        memory.take<Optimizer>(1);
        members = memory.take<Member>(member_count), plan.rows = memory.take<Row>(most_rows()), reported = memory.take<double>(most_rows());
        states = memory.take<Held>((member_count + 1) * MOST_STATES), fills = memory.take<u64>((member_count + 1) * MOST_STATES);
        plan.launches = memory.take<Launch>(Plan::most_launches(most_rows()));
        hypers = memory.take<double>((group_count + 1) * HYPERS);
        arrays = memory.take<const void*>(most_rows() * ARRAYS), plan.table = memory.take<Tensor>(most_rows());
    }
    i64 offset_of(const void* copied) const { return (const char*)copied - (const char*)hypers; }

    int allocate(void*& address, i64 bytes, const char* purpose) {
        address = options.allocate(options.context, size_t(bytes));
        return address ? 0 : fail(OUT_OF_MEMORY, "could not allocate %lld bytes for %s", bytes, purpose);
    }
    void release(void*& address) {
        if (address) device.wait(), options.release(options.context, address);
        address = nullptr;
    }

    int admit(Member& member, i64 index, const OPTGEN_NAME(tensor)& given) {
        constexpr int MOST_AXES = sizeof member.shape / 8;
        if (given.ndim < 0 || given.ndim > MOST_AXES) return fail(BAD_ARGUMENT, "tensor %lld has %d axes; it can have 0 to %d", index, given.ndim, MOST_AXES);
        member.index = index, member.ndim = given.ndim, member.numel = 1, member.group = given.group, member.param = given.param;
        for (i64 axis = 0, bound = 1; axis < given.ndim; ++axis) {
            const i64 length = member.shape[axis] = given.shape[axis];
            if (length < 0 || length > (1ll << 44) / bound) return fail(BAD_ARGUMENT, "tensor %lld has a negative length, or over 2^44 elements", index);
            member.numel *= length, bound *= max(length, 1);
        }
        if ((!given.param && member.numel) || u64(given.param) % PARAM_BYTES) return fail(BAD_ARGUMENT, "the param of tensor %lld is null or misaligned", index);
        if (!given.name && PATTERNS.size()) return fail(BAD_ARGUMENT, "tensor %lld has no name, and the rule goes by names", index);
        return member.set_grad(given.grad, nullptr, 0, 0);
    }

    // Refuses params that overlap. Tied weights that are listed twice would be stepped twice, by threads that race.
    int check_params_apart() {
        i64 count = 0;
        for (const Member* member = members; member < members + member_count; ++member) if (member->numel) plan.rows[count++].member = member;
        qsort(plan.rows, count, sizeof(Row), [](const void* a, const void* b) {
            const u64 first = u64(((const Row*)a)->member->param), second = u64(((const Row*)b)->member->param);
            return (first > second) - (first < second);
        });
        for (const Row* row = plan.rows; row + 1 < plan.rows + count; ++row)
            if (row->member->overlaps(row[1].member->param, 1))
                return fail(BAD_ARGUMENT, "tensors %lld and %lld share memory: give tied weights once", row->member->index, row[1].member->index);
        return 0;
    }

    int match_names(const OPTGEN_NAME(tensor)* tensors) {
        for (const char* const& pattern : PATTERNS) {
            regex_t compiled;
            if (regcomp(&compiled, pattern, REG_EXTENDED | REG_NOSUB)) return fail(OUT_OF_MEMORY, "could not compile the pattern %s", pattern);
            for (i64 index = 0; index < member_count; ++index)
                members[index].matches |= u64(!regexec(&compiled, tensors[index].name, 0, nullptr, 0)) << (&pattern - PATTERNS.begin());
            regfree(&compiled);
        }
        return 0;
    }

    void add_state(i64 tensor, const State& state, i64 count) {
        fills[state_count] = state.fill;
        states[state_count++] = {tensor, state.name, state.dtype, nullptr, count, size_t(count * state.item_bytes)};
    }

    // Lists all the state that a tensor can come to need, so that a checkpoint can be loaded before the first step.
    int list_states(Member& member) {
        member.states = states + state_count;
        const char* refusal = nullptr;
        bool fits = false;
        for (const bool has_inputs : {false, true}) {
            member.has_inputs = has_inputs;
            const Choice view = choose_branch(member, OPTGEN_NAME(defaults)(), false);
            if (view.refusal) refusal = view.refusal;
            for (const bool is_sparse : {false, true}) {
                const Variant* variant = view.refusal ? nullptr : member.variant_for(view, is_sparse);
                if (!variant) continue;
                fits = true;
                for (const int index : variant->operands) {
                    if (index < 0 || find_state(member.states, member.state_count, STATES.begin()[index].name)) continue;
                    const State& state = STATES.begin()[index];
                    const Geometry whole = {{}, view.batch, view.rows, view.columns, 0, 0, 0, 0, 0};
                    add_state(member.index, state, state.level == ELEMENT ? member.numel / state.block : whole.items(state.level)), ++member.state_count;
                }
            }
        }
        return fits ? 0 : fail(BAD_ARGUMENT, "tensor %lld: %s", member.index, refusal);
    }

    i64 place_states() {
        Cursor memory = {state_memory};
        step.updated = memory.take<bool>(1);
        for (i64 slot = 0; slot != i64(REPORT_NAMES.size()); ++slot) step.reports[slot] = memory.take<double>(slot < MODEL_REPORTS ? 1 : most_rows());
        for (Held* state = states; state < states + state_count; ++state) state->data = memory.take<char>(state->bytes, state->bytes < 256 ? 16 : 256);
        return memory.take<u64>(1), memory.size;  // A fill writes whole words.
    }

    int start(const OPTGEN_NAME(tensor)* tensors) {
        for (i64 index = 0; index < member_count; ++index) TRY(admit(members[index], index, tensors[index]));
        TRY(check_params_apart());
        TRY(match_names(tensors));
        for (const int index : STATES_OF_MODEL) add_state(-1, STATES.begin()[index], 1);
        for (i64 index = 0; index < member_count; ++index) TRY(list_states(members[index]));
        TRY(device.open(options));
        const i64 bytes = place_states();
        TRY(allocate(state_memory, bytes, "the state"));
        place_states();
        TRY(device.fill(state_memory, 0, bytes / 8));
        for (i64 index = 0; index < state_count; ++index)
            if (fills[index]) TRY(device.fill(states[index].data, fills[index], ceil_div(states[index].bytes, 8)));
        step.group_count = group_count, step.status = device.status;
        for (size_t slot = 0; slot != STATES_OF_MODEL.size(); ++slot) step.model_states[slot] = (double*)states[slot].data;
        return device.wait();
    }

    // Checks and copies the hypers. `stride` is 0 if all groups share one struct. The table's last row is the model's.
    int take_hypers(const Hypers* given, i64 stride) {
        for (i64 group = 0; group <= group_count; ++group)
            for (const HyperField& field : HYPER_FIELDS) {
                const i64 place = &field - HYPER_FIELDS.begin();
                const double value = ((const double*)(given + group % group_count * stride))[place];
                if (value != value) return fail(BAD_HYPER, "`%s` needs a value that is not NaN", field.name);
                const bool is_above = *field.range == '[' ? value >= field.lower : value > field.lower;
                if (!is_above || !(strchr(field.range, ']') ? value <= field.upper : value < field.upper))
                    return fail(BAD_HYPER, "`%s` must be in %s, not %g", field.name, field.range, value);
                if (field.is_shared && value != ((const double*)given)[place])
                    return fail(BAD_HYPER, "`%s` goes into a value for the whole model, so every group must have the same one", field.name);
                if (field.column >= 0) hypers[group * HYPERS + field.column] = value;
            }
#if OPTGEN_SPARSE
        hypers[group_count * HYPERS + ROWS_VALID] = 1;
#endif
        return 0;
    }

    // Finds the variant for this step's gradient, inputs and hypers.
    int bind(Member& member, const Hypers& given) {
        size_t inputs = 0;
        for (const void* input : member.inputs) inputs += input != nullptr;
        if (inputs % max(INPUT_NAMES.size(), 1)) return fail(BAD_ARGUMENT, "tensor %lld has some of its inputs, but not all", member.index);
        member.has_inputs = inputs, member.is_sparse = member.id_bytes;
        const Choice view = choose_branch(member, given, true);
        if (view.refusal) return fail(BAD_HYPER, "tensor %lld: %s", member.index, view.refusal);
        if (member.id_bytes && view.is_tiled && (view.ndim != 2 || view.rows != member.table_rows()))
            return fail(BAD_ARGUMENT, "the rule has values per row, column or matrix, so the sparse tensor %lld must be a matrix", member.index);
        const Variant* variant = member.variant_for(view, member.id_bytes);
        if (!variant) return fail(BAD_ARGUMENT, "the rule cannot take this kind of gradient for tensor %lld", member.index);
        const i64 capacity = member.id_bytes ? capacity_for(member.id_count) : 0;
        if (variant == member.variant && member.id_bytes == member.planned_id_bytes && has_room(member.capacity, capacity)) return 0;
        for (const int index : variant->operands)
            if (index >= 0 && !find_state(member.states, member.state_count, STATES.begin()[index].name))
                return fail(BAD_HYPER, "these hypers give tensor %lld another state: compile again with them", member.index);
        member.variant = variant, member.choice = view, member.capacity = capacity, member.planned_id_bytes = member.id_bytes;
        return is_planned = false;
    }

    int make_plan(void* stream) {
        plan.list_rows(members, member_count);
        const i64 table_at = offset_of(plan.table), table_bytes = plan.row_count * i64(sizeof(Tensor));
        Cursor needed = {nullptr, table_at + table_bytes};
        plan.fill_table(step, needed);
        if (!block || needed.size > block_bytes) {
            release(block);
            TRY(allocate(block, block_bytes = needed.size, "the tables and scratch"));
        }
        Cursor scratch = {block, table_at + table_bytes};
        plan.fill_table(step, scratch), plan.list_launches();
        step.hypers = (double*)block, step.arrays = (void**)((char*)block + offset_of(arrays)), step.tensors = (Tensor*)((char*)block + table_at);
        TRY(device.write(step.tensors, plan.table, table_bytes, stream));
        TRY(device.index(step, plan.chunks[ELEMENT], stream));
        return is_planned = true, 0;
    }

    int check_ids() {
        volatile i64& row = *device.status;
        if (!row) return 0;
        const i64 status = row;
        const char* const fault = status > 0 ? "a row id is negative or past the last row" : "the offsets do not rise from 0 to the number of ids";
        row = 0;
        // A GPU reports it later, and the table may have been laid out anew since.
        if (OPTGEN_CUDA) return fail(BAD_ID, "in some table %s, so an earlier step changed nothing", fault);
        return fail(BAD_ID, "in tensor %lld %s, so the step changed nothing", plan.rows[max(status, -status) - 1].member->index, fault);
    }

    int run(const Hypers* given, i64 stride, void* stream) {
        has_outcome = false;
        TRY(device.check());
        TRY(check_ids());
        TRY(take_hypers(given, stride));
        bool has_gradients = false;
        for (Member* member = members; member < members + member_count; ++member) {
            if (member->grad) TRY(bind(*member, given[member->group * stride]));
            has_gradients |= member->grad != nullptr;
        }
        if (!has_gradients) return 0;
        if (!is_planned) TRY(make_plan(stream));
        plan.fill_arrays(arrays);
        TRY(device.write(block, hypers, offset_of(arrays + plan.row_count * ARRAYS), stream));
        TRY(device.run(step, plan.launches, plan.launch_count, plan.elements, stream));
        has_outcome = true;
        return OPTGEN_CUDA ? 0 : check_ids();
    }

    int read_updated(int& updated, void* stream) {
        bool flag = true;
        if (CAN_SKIP) TRY(device.read(&flag, step.updated, sizeof flag, stream));
        return updated = has_outcome && flag, check_ids();
    }

    // Reads a report: one value, or one for each tensor. What the last step did not compute is NaN.
    int read_report(i64 slot, double* values, void* stream) {
        const bool is_per_tensor = slot >= MODEL_REPORTS;
        for (i64 index = 0; index < (is_per_tensor ? member_count : 1); ++index) values[index] = NAN;
        if (!has_outcome) return 0;
        TRY(device.read(is_per_tensor ? reported : values, step.reports[slot], 8 * (is_per_tensor ? plan.row_count : 1), stream));
        for (i64 row = 0; is_per_tensor && row < plan.row_count; ++row)
            if (arrays[row * ARRAYS] && plan.rows[row].variant->branch >= 0) values[plan.rows[row].member->index] = reported[row];
        return check_ids();
    }
};

// optgen replaces this file only while it is unedited: ad3592dcb37eb571
