// A libfabric that passes everything on to the one at REAL, but refuses reads that are longer than
// FAULTY_FABRIC_MAX_BYTES, and sends after the first FAULTY_FABRIC_SENDS.
#include <dlfcn.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdlib.h>

#define CALL(name) ((__typeof__(&name))dlsym(dlopen(REAL, RTLD_NOW | RTLD_DEEPBIND), #name))

static struct fi_ops_fabric real_fabric, faulty_fabric;
static struct fi_ops_domain real_domain, faulty_domain;
static struct fi_ops_tagged real_messages, faulty_messages;
static struct fi_ops_rma real_rma, faulty_rma;

static int exceeds(size_t amount, const char* variable) {
  return getenv(variable) && amount > strtoul(getenv(variable), NULL, 10);
}

static ssize_t read_remote(struct fid_ep* endpoint, void* into, size_t bytes, void* memory,
                           fi_addr_t peer, uint64_t address, uint64_t key, void* context) {
  if (exceeds(bytes, "FAULTY_FABRIC_MAX_BYTES")) {
    return -FI_EMSGSIZE;
  }
  return real_rma.read(endpoint, into, bytes, memory, peer, address, key, context);
}

static ssize_t send_message(struct fid_ep* endpoint, const void* data, size_t bytes, void* memory,
                            fi_addr_t peer, uint64_t tag, void* context) {
  static size_t sent;
  if (exceeds(sent, "FAULTY_FABRIC_SENDS")) {
    return -FI_EIO;
  }
  ssize_t status = real_messages.send(endpoint, data, bytes, memory, peer, tag, context);
  sent += status == 0;
  return status;
}

static int open_endpoint(struct fid_domain* domain, struct fi_info* info, struct fid_ep** made,
                         void* context) {
  int status = real_domain.endpoint(domain, info, made, context);
  if (status != 0) {
    return status;
  }
  faulty_messages = real_messages = *(*made)->tagged;
  faulty_messages.send = send_message;
  (*made)->tagged = &faulty_messages;
  faulty_rma = real_rma = *(*made)->rma;
  faulty_rma.read = read_remote;
  (*made)->rma = &faulty_rma;
  return 0;
}

static int open_domain(struct fid_fabric* fabric, struct fi_info* info, struct fid_domain** made,
                       void* context) {
  int status = real_fabric.domain(fabric, info, made, context);
  if (status != 0) {
    return status;
  }
  faulty_domain = real_domain = *(*made)->ops;
  faulty_domain.endpoint = open_endpoint;
  (*made)->ops = &faulty_domain;
  return 0;
}

int fi_fabric(struct fi_fabric_attr* attributes, struct fid_fabric** made, void* context) {
  int status = CALL(fi_fabric)(attributes, made, context);
  if (status != 0) {
    return status;
  }
  faulty_fabric = real_fabric = *(*made)->ops;
  faulty_fabric.domain = open_domain;
  (*made)->ops = &faulty_fabric;
  return 0;
}

int fi_getinfo(uint32_t version, const char* node, const char* service, uint64_t flags,
               const struct fi_info* hints, struct fi_info** list) {
  return CALL(fi_getinfo)(version, node, service, flags, hints, list);
}

struct fi_info* fi_dupinfo(const struct fi_info* info) { return CALL(fi_dupinfo)(info); }
uint32_t fi_version(void) { return CALL(fi_version)(); }
void fi_freeinfo(struct fi_info* info) { CALL(fi_freeinfo)(info); }
const char* fi_strerror(int number) { return CALL(fi_strerror)(number); }
