/* A window's group, name, info, attributes, error handler and integer handle. */
#include "check.h"

static void *attribute(MPI_Win win, int key) {
    void *value = NULL;
    int found;
    MPI_Win_get_attr(win, key, &value, &found);
    CHECK(found || !value);
    return value;
}

static void it_describes_itself(enum flavor flavor) {
    const int codes[] = {MPI_WIN_FLAVOR_ALLOCATE, MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_DYNAMIC};
    struct window w = open_window(flavor, 24);
    CHECK(attribute(w.win, MPI_WIN_BASE) == (flavor == DYNAMIC ? MPI_BOTTOM : w.memory));
    CHECK(*(MPI_Aint *)attribute(w.win, MPI_WIN_SIZE) == (flavor == DYNAMIC ? 0 : 24));
    CHECK(*(int *)attribute(w.win, MPI_WIN_DISP_UNIT) == 1);
    CHECK(*(int *)attribute(w.win, MPI_WIN_CREATE_FLAVOR) == codes[flavor]);
    CHECK(*(int *)attribute(w.win, MPI_WIN_MODEL) == MPI_WIN_UNIFIED);
    CHECK(MPI_Win_f2c(MPI_Win_c2f(w.win)) == w.win);
    CHECK(MPI_Win_f2c(MPI_Win_c2f(MPI_WIN_NULL)) == MPI_WIN_NULL);

    MPI_Group group, world;
    int likeness;
    MPI_Win_get_group(w.win, &group);
    close_window(&w);
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_compare(group, world, &likeness);
    CHECK(likeness == MPI_IDENT);
    MPI_Group_free(&group), MPI_Group_free(&world);
}

static void a_long_name_is_cut(MPI_Win win) {
    char name[MPI_MAX_OBJECT_NAME], longer[2 * MPI_MAX_OBJECT_NAME] = "";
    int length;
    MPI_Win_get_name(win, name, &length);
    CHECK(length == 0 && !name[0]);
    MPI_Win_set_name(win, memset(longer, 'x', sizeof longer - 1));
    MPI_Win_get_name(win, name, &length);
    CHECK(length == MPI_MAX_OBJECT_NAME - 1 && strspn(name, "x") == strlen(name));
}

static int hint_is(MPI_Win win, const char *key, const char *expected) {
    MPI_Info info;
    char value[100];
    int found;
    MPI_Win_get_info(win, &info);
    MPI_Info_get(info, key, sizeof value - 1, value, &found);
    MPI_Info_free(&info);
    return found ? expected && !strcmp(value, expected) : !expected;
}

static void info_has_the_hints_in_force(MPI_Win win) {
    MPI_Info info;
    CHECK(hint_is(win, "accumulate_ordering", "rar,raw,war,waw"));
    MPI_Info_create(&info);
    MPI_Info_set(info, "accumulate_ordering", "none");
    MPI_Info_set(info, "alloc_shared_noncontig", "true");
    MPI_Info_set(info, "colour", "blue");
    MPI_Win_set_info(win, info);
    MPI_Info_free(&info);
    CHECK(hint_is(win, "accumulate_ordering", "none") && hint_is(win, "no_locks", "false"));
    CHECK(hint_is(win, "alloc_shared_noncontig", "false") && hint_is(win, "colour", NULL));
}

static void a_shared_window_reports_the_layout_hint_last_given(void) {
    MPI_Info info;
    MPI_Win win;
    void *memory;
    MPI_Info_create(&info);
    MPI_Info_set(info, "alloc_shared_noncontig", "true");
    MPI_Win_allocate_shared(8, 1, info, MPI_COMM_SELF, &memory, &win);
    CHECK(hint_is(win, "alloc_shared_noncontig", "true"));
    MPI_Info_set(info, "alloc_shared_noncontig", "false");
    MPI_Win_set_info(win, info);
    CHECK(hint_is(win, "alloc_shared_noncontig", "false"));
    MPI_Info_free(&info);
    MPI_Win_free(&win);
}

static int count_deletion(MPI_Win win, int key, void *value, void *step) {
    (void)key;
    CHECK(*(MPI_Aint *)attribute(win, MPI_WIN_SIZE) == 8);
    *(int *)value += *(int *)step;
    return MPI_SUCCESS;
}

static void attributes_are_deleted_once_even_after_their_key(void) {
    struct window w = open_window(ALLOCATE, 8);
    int key, step = 1, deleted[3] = {0};
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, count_deletion, &key, &step);
    CHECK(attribute(w.win, key) == NULL);
    MPI_Win_set_attr(w.win, key, &deleted[0]);
    MPI_Win_set_attr(w.win, key, &deleted[1]);
    CHECK(attribute(w.win, key) == &deleted[1] && deleted[0] == 1);
    MPI_Win_delete_attr(w.win, key);
    CHECK(attribute(w.win, key) == NULL && deleted[1] == 1);
    MPI_Win_set_attr(w.win, key, &deleted[2]);
    int copy = key, other;
    MPI_Win_free_keyval(&key);
    CHECK(key == MPI_KEYVAL_INVALID && deleted[2] == 0);
    /* A second free must not let the host give the number out again. */
    MPI_Win_free_keyval(&(int){copy});
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, MPI_WIN_NULL_DELETE_FN, &other, NULL);
    CHECK(other != copy);
    MPI_Win_free_keyval(&other);
    close_window(&w);
    CHECK(deleted[0] == 1 && deleted[1] == 1 && deleted[2] == 1);
}

static MPI_Win raised_on;
static int raised;

static void note_error(MPI_Win *win, int *code, ...) { raised_on = *win, raised = *code; }

static void a_handler_outlives_the_programs_references(MPI_Win win) {
    MPI_Errhandler handler, again;
    for (int i = 0; i < 10; i++) {
        MPI_Win_get_errhandler(win, &handler);
        CHECK(handler == MPI_ERRORS_ARE_FATAL);
        MPI_Errhandler_free(&handler);
    }
    MPI_Win_create_errhandler(note_error, &handler);
    MPI_Win_set_errhandler(win, handler);
    MPI_Win_get_errhandler(win, &again);
    CHECK(again == handler);
    MPI_Errhandler_free(&handler), MPI_Errhandler_free(&again);
    CHECK(handler == MPI_ERRHANDLER_NULL);
    FAILS(MPI_ERR_RMA_SYNC, MPI_Win_unlock_all(win));
    CHECK(raised_on == win && class_of(raised) == MPI_ERR_RMA_SYNC);
    CHECK(MPI_Win_call_errhandler(win, MPI_ERR_OTHER) == MPI_SUCCESS && raised == MPI_ERR_OTHER);
}

int main(void) {
    start(MPI_THREAD_SINGLE);
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++) it_describes_itself(flavor);
    attributes_are_deleted_once_even_after_their_key();
    a_shared_window_reports_the_layout_hint_last_given();
    struct window w = open_window(ALLOCATE, 8);
    a_long_name_is_cut(w.win);
    info_has_the_hints_in_force(w.win);
    a_handler_outlives_the_programs_references(w.win);
    close_window(&w);
    return MPI_Finalize();
}
