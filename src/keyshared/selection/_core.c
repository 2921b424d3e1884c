/* The slot table and the lookups that read it. _portable.py is the reference for both types.
 *
 * A Table never changes once built, so it needs no lock. The only mutable state here is a Reader's
 * reference to its table, and current_table() is the only lookup code that touches it.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "_murmur3.h"
#include "_rendezvous.h"

typedef uint16_t OwnerIndex;

#define NOBODY 0
#define OWNERS_MAX (UINT16_MAX + 1)
#define TABLE_SIZE_MAX (1 << 24)

/* ---- Keys ---------------------------------------------------------------------------------- */

/* Each of these returns the key's hash, or -1 with an exception set. */

static inline int32_t
hash_bytes(const char *data, Py_ssize_t length)
{
    return (int32_t)(murmur3(data, (size_t)length) & 0x7FFFFFFF);
}

static inline int32_t
hash_text(PyObject *text)
{
    if (PyUnicode_IS_COMPACT_ASCII(text)) {
        return hash_bytes(PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text));
    }
    /* The interpreter encodes a string once, and keeps the result with it. */
    Py_ssize_t length;
    const char *utf8 = PyUnicode_AsUTF8AndSize(text, &length);
    return utf8 == NULL ? -1 : hash_bytes(utf8, length);
}

static int32_t
hash_decimal(long long number)
{
    char buffer[sizeof "-9223372036854775808"];
    char *end = buffer + sizeof buffer, *start = end;
    unsigned long long rest = (unsigned long long)number;
    if (number < 0) {
        rest = 0 - rest;
    }
    do {
        *--start = (char)('0' + rest % 10);
        rest /= 10;
    } while (rest > 0);
    if (number < 0) {
        *--start = '-';
    }
    return hash_bytes(start, end - start);
}

static int32_t
hash_integer(PyObject *key)
{
    PyObject *number = PyNumber_Index(key);
    if (number == NULL) {
        return -1;
    }
    int overflow;
    long long small = PyLong_AsLongLongAndOverflow(number, &overflow);
    int32_t hash;
    if (overflow) {
        PyObject *text = PyObject_Str(number);
        hash = text == NULL ? -1 : hash_text(text);
        Py_XDECREF(text);
    }
    else {
        hash = hash_decimal(small);
    }
    Py_DECREF(number);
    return hash;
}

static void
raise_wrong_type(const char *expectation, PyObject *value)
{
    PyObject *name = PyType_GetName(Py_TYPE(value));
    if (name != NULL) {
        PyErr_Format(PyExc_TypeError, "%s, not %U", expectation, name);
        Py_DECREF(name);
    }
}

static inline int
is_integer(PyObject *value)
{
    return PyIndex_Check(value) && !PyBool_Check(value);
}

static inline int32_t
hash_key(PyObject *key)
{
    if (PyUnicode_Check(key)) {
        return hash_text(key);
    }
    if (PyBytes_Check(key)) {
        return hash_bytes(PyBytes_AS_STRING(key), PyBytes_GET_SIZE(key));
    }
    if (is_integer(key)) {
        return hash_integer(key);
    }
    raise_wrong_type("a key must be str, bytes or int", key);
    return -1;
}

/* ---- Table --------------------------------------------------------------------------------- */

typedef struct {
    PyObject_HEAD
    PyObject *members; /* dict: consumer -> owner index */
    PyObject *owners;  /* tuple: owner index -> consumer or None */
    unsigned int first_slot;
    unsigned int size;
    OwnerIndex *cells; /* For slots 0 to size, ends included. Each is a valid index of owners. */
} Table;

static PyTypeObject TableType;

/* Returns a table with a copy of `cells`, or with no slot owned if that is NULL. */
static Table *
make_table(PyObject *members, PyObject *owners, uint32_t first_slot, uint32_t size,
           const OwnerIndex *cells)
{
    Table *table = (Table *)PyType_GenericAlloc(&TableType, 0);
    if (table == NULL) {
        return NULL;
    }
    table->members = Py_NewRef(members);
    table->owners = Py_NewRef(owners);
    table->first_slot = first_slot;
    table->size = size;

    size_t bytes = (size + 1) * sizeof(OwnerIndex);
    table->cells = cells == NULL ? PyMem_Calloc(1, bytes) : PyMem_Malloc(bytes);
    if (table->cells == NULL) {
        Py_DECREF(table);
        return (Table *)PyErr_NoMemory();
    }
    if (cells != NULL) {
        memcpy(table->cells, cells, bytes);
    }
    return table;
}

static PyObject *
Table_new(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    int first_slot, size;
    if (!PyArg_ParseTuple(args, "ii:Table", &first_slot, &size)) {
        return NULL;
    }
    if (first_slot < 0 || first_slot > 1 || size < 1 || size > TABLE_SIZE_MAX) {
        return PyErr_Format(PyExc_ValueError, "no table has %d slots from %d", size, first_slot);
    }
    PyObject *members = PyDict_New();
    PyObject *owners = members == NULL ? NULL : PyTuple_Pack(1, Py_None);
    Table *table = owners == NULL ? NULL : make_table(members, owners, first_slot, size, NULL);
    Py_XDECREF(members);
    Py_XDECREF(owners);
    return (PyObject *)table;
}

/* Like a tuple, a table has no tp_clear: any cycle through it also passes something mutable. */
static int
Table_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Table *)self)->members);
    Py_VISIT(((Table *)self)->owners);
    return 0;
}

static void
Table_dealloc(PyObject *self)
{
    Table *table = (Table *)self;
    PyObject_GC_UnTrack(self);
    Py_XDECREF(table->members);
    Py_XDECREF(table->owners);
    PyMem_Free(table->cells);
    Py_TYPE(self)->tp_free(self);
}

/* Writes one (start, end, owner index) into a table that nobody else has seen yet. */
static int
fill_run(Table *table, PyObject *run)
{
    if (!PyTuple_Check(run) || PyTuple_GET_SIZE(run) != 3) {
        raise_wrong_type("a run must be a tuple of three", run);
        return -1;
    }
    Py_ssize_t fields[3];
    for (int i = 0; i < 3; i++) {
        fields[i] = PyLong_AsSsize_t(PyTuple_GET_ITEM(run, i));
        if (fields[i] == -1 && PyErr_Occurred()) {
            return -1;
        }
    }
    Py_ssize_t start = fields[0], end = fields[1], index = fields[2];
    if (start < 0 || start > end || end > (Py_ssize_t)table->size || index < 0 ||
        index >= PyTuple_GET_SIZE(table->owners)) {
        PyErr_Format(PyExc_ValueError, "the run %R does not fit the table", run);
        return -1;
    }
    for (Py_ssize_t slot = start; slot <= end; slot++) {
        table->cells[slot] = (OwnerIndex)index;
    }
    return 0;
}

static PyObject *
Table_patched(PyObject *self, PyObject *args)
{
    Table *old = (Table *)self;
    PyObject *members, *owners, *iterable;
    if (!PyArg_ParseTuple(args, "O!O!O:patched", &PyDict_Type, &members, &PyTuple_Type, &owners,
                          &iterable)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(owners);
    if (count < PyTuple_GET_SIZE(old->owners) || count > OWNERS_MAX) {
        return PyErr_Format(PyExc_ValueError, "%zd owners do not fit the table", count);
    }
    PyObject *runs = PySequence_Tuple(iterable);
    if (runs == NULL) {
        return NULL;
    }
    Table *table = make_table(members, owners, old->first_slot, old->size, old->cells);
    for (Py_ssize_t i = 0; table != NULL && i < PyTuple_GET_SIZE(runs); i++) {
        if (fill_run(table, PyTuple_GET_ITEM(runs, i)) < 0) {
            Py_CLEAR(table);
        }
    }
    Py_DECREF(runs);
    return (PyObject *)table;
}

/* Returns the first slot from `slot` on where two tables differ, or one past `last`. */
static inline uint32_t
next_difference(const OwnerIndex *ours, const OwnerIndex *theirs, uint32_t slot, uint32_t last)
{
    enum { STRIDE = 16 }; /* Most cells are equal after a change, so take several at a time. */
    while (slot + STRIDE <= last &&
           memcmp(ours + slot, theirs + slot, STRIDE * sizeof(OwnerIndex)) == 0) {
        slot += STRIDE;
    }
    while (slot <= last && ours[slot] == theirs[slot]) {
        slot++;
    }
    return slot;
}

static PyObject *
new_range(PyObject *make_range, uint32_t start, uint32_t end)
{
    PyObject *ends[2] = {PyLong_FromLong(start), NULL};
    ends[1] = ends[0] == NULL ? NULL : PyLong_FromLong(end);
    PyObject *range = ends[1] == NULL ? NULL : PyObject_Vectorcall(make_range, ends, 2, NULL);
    Py_XDECREF(ends[0]);
    Py_XDECREF(ends[1]);
    return range;
}

/* One side of a diff, while it is collected in slot order. */
typedef struct {
    PyObject *make_range;
    PyObject *ranges; /* dict: owner index -> list of ranges */
    /* The latest entry: its owner, that owner's list (borrowed from `ranges`), and its ends. */
    OwnerIndex index;
    PyObject *list;
    uint32_t start, end;
} Report;

/* Adds `range`, which is from `start` to `end`, merging it with one that it touches. */
static int
report_add(Report *report, OwnerIndex index, PyObject *range, uint32_t start, uint32_t end)
{
    if (index == NOBODY) {
        return 0;
    }
    if (index != report->index) {
        PyObject *key = PyLong_FromLong(index), *empty = key == NULL ? NULL : PyList_New(0);
        report->list = empty == NULL ? NULL : PyDict_SetDefault(report->ranges, key, empty);
        Py_XDECREF(key);
        Py_XDECREF(empty);
        if (report->list == NULL) {
            return -1;
        }
    }
    else if (start == report->end + 1) {
        report->end = end;
        PyObject *merged = new_range(report->make_range, report->start, end);
        Py_ssize_t latest = PyList_GET_SIZE(report->list) - 1;
        return merged == NULL ? -1 : PyList_SetItem(report->list, latest, merged);
    }
    report->index = index;
    report->start = start;
    report->end = end;
    return PyList_Append(report->list, range);
}

static int
report_moves(const Table *before, const Table *after, Report *lost, Report *gained)
{
    const OwnerIndex *old = before->cells, *new = after->cells;
    uint32_t last = before->size, start, end;
    for (start = 0; (start = next_difference(old, new, start, last)) <= last; start = end + 1) {
        end = start;
        while (end < last && old[end + 1] == old[start] && new[end + 1] == new[start]) {
            end++;
        }
        /* Making ranges is most of the cost, so the two sides share them. */
        PyObject *range = new_range(lost->make_range, start, end);
        int failed = range == NULL || report_add(lost, old[start], range, start, end) < 0 ||
                     report_add(gained, new[start], range, start, end) < 0;
        Py_XDECREF(range);
        if (failed) {
            return -1;
        }
    }
    return 0;
}

static PyObject *
Table_diff(PyObject *self, PyObject *args)
{
    Table *before = (Table *)self, *after;
    PyObject *make_range;
    if (!PyArg_ParseTuple(args, "O!O:diff", &TableType, &after, &make_range)) {
        return NULL;
    }
    if (after->size != before->size) {
        return PyErr_Format(PyExc_ValueError, "only tables of one size can be compared");
    }
    Report lost = {.make_range = make_range}, gained = lost;
    PyObject *both = NULL;
    if ((lost.ranges = PyDict_New()) != NULL && (gained.ranges = PyDict_New()) != NULL &&
        report_moves(before, after, &lost, &gained) == 0) {
        both = PyTuple_Pack(2, lost.ranges, gained.ranges);
    }
    Py_XDECREF(lost.ranges);
    Py_XDECREF(gained.ranges);
    return both;
}

/* Returns the key's slot, or -1 with an exception set. */
static inline int32_t
slot_of(const Table *table, PyObject *key)
{
    int32_t hash = hash_key(key);
    if (hash < 0) {
        return -1;
    }
    uint32_t slot = table->first_slot + (uint32_t)hash % table->size;
    return slot == 0 ? 1 : (int32_t)slot; /* Pulsar keeps 0 to mean "not computed". */
}

/* Returns `number` as a slot of this table, or -1 with an exception set. */
static int32_t
checked_slot(const Table *table, PyObject *number)
{
    if (!is_integer(number)) {
        raise_wrong_type("a slot must be an int", number);
        return -1;
    }
    Py_ssize_t slot = PyNumber_AsSsize_t(number, NULL); /* Clamps what does not fit. */
    if (slot == -1 && PyErr_Occurred()) {
        return -1;
    }
    Py_ssize_t first = table->first_slot, last = first + table->size - 1;
    if (slot < first || slot > last) {
        PyErr_Format(PyExc_ValueError, "a slot must be from %zd to %zd, not %S", first, last,
                     number);
        return -1;
    }
    return (int32_t)slot;
}

/* Passes on the failure of either function above. */
static inline PyObject *
owner_at(const Table *table, int32_t slot)
{
    return slot < 0 ? NULL : Py_NewRef(PyTuple_GET_ITEM(table->owners, table->cells[slot]));
}

static PyMemberDef Table_members[] = {
    {"members", T_OBJECT_EX, offsetof(Table, members), READONLY, NULL},
    {"owners", T_OBJECT_EX, offsetof(Table, owners), READONLY, NULL},
    {"first_slot", T_UINT, offsetof(Table, first_slot), READONLY, NULL},
    {"size", T_UINT, offsetof(Table, size), READONLY, NULL},
    {0},
};

static PyMethodDef Table_methods[] = {
    {"patched", Table_patched, METH_VARARGS,
     PyDoc_STR("patched($self, members, owners, runs, /)\n--\n\n"
               "Return a copy with these members, in which the runs have their new owners.")},
    {"diff", Table_diff, METH_VARARGS,
     PyDoc_STR("diff($self, after, make_range, /)\n--\n\n"
               "Return the ranges that each owner index lost, and those that each gained.")},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyTypeObject TableType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "keyshared.selection._core.Table",
    .tp_doc = PyDoc_STR("Table(first_slot, size, /)\n--\n\nAn immutable slot-to-consumer table."),
    .tp_basicsize = sizeof(Table),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = Table_new,
    .tp_traverse = Table_traverse,
    .tp_dealloc = Table_dealloc,
    .tp_members = Table_members,
    .tp_methods = Table_methods,
};

/* ---- Reader -------------------------------------------------------------------------------- */

typedef struct {
    PyObject_HEAD
    PyObject *table; /* Replaced by writers, through the attribute _table. */
} Reader;

static PyMemberDef Reader_members[] = {
    {"_table", T_OBJECT_EX, offsetof(Reader, table), 0, NULL},
    {0},
};

/* Returns a strong reference, since a key's __index__ or another thread may publish a new table
 * in the middle of a lookup. */
static inline Table *
current_table(PyObject *reader)
{
#ifdef Py_GIL_DISABLED
    /* A load followed by an incref would race with a writer's release of the old table. The
     * interpreter's own attribute read does not. */
    PyObject *table = PyMember_GetOne((const char *)reader, &Reader_members[0]);
#else
    PyObject *table = Py_XNewRef(((Reader *)reader)->table);
#endif
    if (table != NULL && Py_IS_TYPE(table, &TableType)) {
        return (Table *)table;
    }
    Py_XDECREF(table);
    PyErr_SetString(PyExc_AttributeError, "this selector has no table: was its __init__ called?");
    return NULL;
}

static PyObject *
Reader_select(PyObject *self, PyObject *key)
{
    Table *table = current_table(self);
    if (table == NULL) {
        return NULL;
    }
    PyObject *owner = owner_at(table, slot_of(table, key));
    Py_DECREF(table);
    return owner;
}

static PyObject *
Reader_select_many(PyObject *self, PyObject *iterable)
{
    if (PyUnicode_Check(iterable) || PyBytes_Check(iterable)) {
        raise_wrong_type("select_many takes a collection of keys", iterable);
        return NULL;
    }
    /* A list could change under us. A tuple cannot. */
    PyObject *keys = PySequence_Tuple(iterable);
    if (keys == NULL) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(keys);
    Table *table = current_table(self);
    PyObject *owners = table == NULL ? NULL : PyList_New(count);
    for (Py_ssize_t i = 0; owners != NULL && i < count; i++) {
        PyObject *owner = owner_at(table, slot_of(table, PyTuple_GET_ITEM(keys, i)));
        if (owner == NULL) {
            Py_CLEAR(owners);
        }
        else {
            PyList_SET_ITEM(owners, i, owner);
        }
    }
    Py_XDECREF(table);
    Py_DECREF(keys);
    return owners;
}

static PyObject *
Reader_slot(PyObject *self, PyObject *key)
{
    Table *table = current_table(self);
    int32_t slot = table == NULL ? -1 : slot_of(table, key);
    Py_XDECREF(table);
    return slot < 0 ? NULL : PyLong_FromLong(slot);
}

static PyObject *
Reader_owner(PyObject *self, PyObject *slot)
{
    Table *table = current_table(self);
    PyObject *owner = table == NULL ? NULL : owner_at(table, checked_slot(table, slot));
    Py_XDECREF(table);
    return owner;
}

static int
Reader_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Reader *)self)->table);
    return 0;
}

static int
Reader_clear(PyObject *self)
{
    Py_CLEAR(((Reader *)self)->table);
    return 0;
}

static void
Reader_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Reader_clear(self);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef Reader_methods[] = {
    {"select", Reader_select, METH_O,
     PyDoc_STR("select($self, key, /)\n--\n\nReturn the consumer that owns the key, or None.")},
    {"select_many", Reader_select_many, METH_O,
     PyDoc_STR("select_many($self, keys, /)\n--\n\n"
               "Return the owner of each key, all from one snapshot.")},
    {"slot", Reader_slot, METH_O, PyDoc_STR("slot($self, key, /)\n--\n\nReturn the key's slot.")},
    {"owner", Reader_owner, METH_O,
     PyDoc_STR("owner($self, slot, /)\n--\n\nReturn the consumer that owns the slot, or None.")},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0},
};

static PyTypeObject ReaderType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "keyshared.selection._core.Reader",
    .tp_doc = PyDoc_STR("Lookups in whichever table was last stored in _table."),
    .tp_basicsize = sizeof(Reader),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = Reader_traverse,
    .tp_clear = Reader_clear,
    .tp_dealloc = Reader_dealloc,
    .tp_members = Reader_members,
    .tp_methods = Reader_methods,
};

/* ---- Module -------------------------------------------------------------------------------- */

static int
core_exec(PyObject *module)
{
    /* Only object's own constructor refuses a subclass that is still abstract. */
    ReaderType.tp_new = PyBaseObject_Type.tp_new;
    return PyModule_AddType(module, &TableType) < 0 ? -1 : PyModule_AddType(module, &ReaderType);
}

static PyModuleDef_Slot core_slots[] = {
    {Py_mod_exec, core_exec},
#ifdef Py_mod_multiple_interpreters
    {Py_mod_multiple_interpreters, Py_MOD_MULTIPLE_INTERPRETERS_NOT_SUPPORTED}, /* Static types. */
#endif
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};

static PyMethodDef core_functions[] = {
    {"contest", keyshared_contest, METH_VARARGS,
     PyDoc_STR("contest($module, before, bids, changed, logs, /)\n--\n\n"
               "Return each slot's winner after a change, and runs that cover those that moved.")},
    {0},
};

static PyModuleDef core_module = {
    PyModuleDef_HEAD_INIT,
    .m_name = "keyshared.selection._core",
    .m_doc = PyDoc_STR("The slot table and the lookups that read it."),
    .m_methods = core_functions,
    .m_slots = core_slots,
};

PyMODINIT_FUNC
PyInit__core(void)
{
    return PyModuleDef_Init(&core_module);
}
