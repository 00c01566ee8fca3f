/* Preloaded, it makes UCX seem to be one that reaches the stand-ins' GPUs, as a network card would.
 * A GPU's memory that UCX is told is the host's aborts the process.
 * It also has the setting that forbids emulation, though over TCP the real UCX beneath it emulates. With
 * STAND_IN_NO_GPUDIRECT in the environment, that setting cancels puts and gets, as it would without a way to the GPU. */
#define _GNU_SOURCE
#include "gpu.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static uintptr_t bytes_at(uintptr_t address) {
    return address - GPU_ZONE < GPU_SHADOW ? address + GPU_SHADOW : address;
}

static void *reach(const void *address, ucs_memory_type_t *type) {
    void *bytes = (void *)bytes_at((uintptr_t)address);
    if ((bytes == address) != (*type == UCS_MEMORY_TYPE_HOST)) abort();
    return *type = UCS_MEMORY_TYPE_HOST, bytes;
}

void ucp_get_version(unsigned *major, unsigned *minor, unsigned *release) {
    REAL(ucp_get_version)(major, minor, release);
    if (*minor < 16) *minor = 16;
}

static const char EMULATION[] = "PROTO_EMULATION_ENABLE";
static const ucp_config_t *_Atomic without_emulation;

ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value) {
    if (strcmp(name, EMULATION)) return REAL(ucp_config_modify)(config, name, value);
    without_emulation = *value == 'n' ? config : NULL;
    return UCS_OK;
}

void ucp_config_print(const ucp_config_t *config, FILE *to, const char *title, ucs_config_print_flags_t flags) {
    fprintf(to, "UCX_%s=%s\n", EMULATION, config == without_emulation ? "n" : "y");
    REAL(ucp_config_print)(config, to, title, flags);
}

static _Atomic bool cancels;

void ucp_config_release(ucp_config_t *config) {
    if (config == without_emulation) {
        without_emulation = NULL;
        cancels = getenv("STAND_IN_NO_GPUDIRECT") != NULL;
    }
    REAL(ucp_config_release)(config);
}

ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *answer) {
    ucs_status_t status = REAL(ucp_context_query)(context, answer);
    if (answer->field_mask & UCP_ATTR_FIELD_MEMORY_TYPES)
        answer->memory_types |= UCS_BIT(UCS_MEMORY_TYPE_CUDA) | UCS_BIT(UCS_MEMORY_TYPE_ROCM);
    return status;
}

ucs_status_t ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *asked, ucp_mem_h *memory) {
    ucp_mem_map_params_t it = *asked;
    if (it.field_mask & UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE) it.address = reach(it.address, &it.memory_type);
    return REAL(ucp_mem_map)(context, &it, memory);
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h endpoint, const void *buffer, size_t count, uint64_t address,
                             ucp_rkey_h key, const ucp_request_param_t *asked) {
    if (cancels) return UCS_STATUS_PTR(UCS_ERR_CANCELED);
    ucp_request_param_t it = *asked;
    buffer = reach(buffer, &it.memory_type);
    return REAL(ucp_put_nbx)(endpoint, buffer, count, bytes_at(address), key, &it);
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h endpoint, void *buffer, size_t count, uint64_t address, ucp_rkey_h key,
                             const ucp_request_param_t *asked) {
    if (cancels) return UCS_STATUS_PTR(UCS_ERR_CANCELED);
    ucp_request_param_t it = *asked;
    buffer = reach(buffer, &it.memory_type);
    return REAL(ucp_get_nbx)(endpoint, buffer, count, bytes_at(address), key, &it);
}
