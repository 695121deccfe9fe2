// Commands for the proxy, the host thread that sends to remote peers. The engine's
// `protocol::proxy` has their format.
#pragma once
#include "wait.cuh"

// The proxy empties the FIFO whatever the network does, so only a stopped host leaves it full.
constexpr u64 FIFO_DEADLINE_NS = 60000000000;

INLINE u64 command_header(u64 kind, const Channel& channel, u32 peer) {
  u64 rows = (((kind << ROW_BITS) | channel.own_row) << ROW_BITS) | channel.peer_row;
  return (rows << RANK_BITS) | peer;
}

// Any thread may push. Commands that a barrier separates keep their order.
OUTLINED void push_command(u64 header, u64 sequence, u64 first, u64 second, u64 third, u64 fourth) {
  const DevComm& comm = block_state.comm;
  u64 tail = load_relaxed(comm.buffer + COMM_FIFO_KNOWN_TAIL);
  u64 ticket = atomicAdd((u64*)(comm.buffer + COMM_FIFO_HEAD), 1);
  u64 entry = comm.net_buffer + NET_FIFO + ticket % FIFO_ENTRIES * FIFO_ENTRY_BYTES;
  u64 lap = ticket / FIFO_ENTRIES % 2 == 0 ? LAP_BIT : 0;
  u64 start = 0;
  // The stores are inside the loop, since a thread of the same wavefront may be waiting for them.
  bool is_done = false;
#pragma unroll 1
  while (!is_done) {
    if (ticket < tail + FIFO_ENTRIES) {
      store_pair(entry, lap | header, lap | sequence);
      store_pair(entry + 16, lap | first, lap | second);
      store_pair(entry + 32, lap | third, lap | fourth);
      is_done = true;
    } else {
      tail = load_acquire(comm.net_buffer + NET_FIFO_TAIL);
      store_relaxed(comm.buffer + COMM_FIFO_KNOWN_TAIL, tail);
      start = start == 0 ? nanoseconds() : start;
      if (nanoseconds() - start > FIFO_DEADLINE_NS) {
        note_failure(failure_word(TIMEOUT, comm.rank, comm.rank));
        is_done = true;
      }
    }
  }
}

// A signal for a remote peer, and the put that goes before it if there is one.
struct RemoteSignal {
  u64 source;
  u64 destination;
  u32 bytes;
  // The count that `PUT_DONE` will reach. It is 0 without a put.
  u32 put_number;
  u32 semaphore;
  // It is 0 for a put without a signal.
  u32 count;
};

INLINE void push_signal(const Channel& channel, u32 peer, u64 sequence,
                        const RemoteSignal& signal) {
  bool has_put = signal.put_number != 0;
  if (has_put) {
    fence_system();
  }
  u64 header = command_header(has_put ? COMMAND_PUT : COMMAND_SIGNAL, channel, peer);
  u64 size = ((u64)signal.put_number << 32) | signal.bytes;
  u64 signal_word = ((u64)signal.semaphore << 32) | signal.count;
  push_command(header, sequence, signal.source, signal.destination, size, signal_word);
}

// Waits until the put with this number has left its send slot. Returns false on failure.
INLINE bool wait_for_put(const Channel& channel, u32 peer, u64 sequence, u32 number) {
  u64 address = semaphore_in(channel.net_pad(peer), PUT_DONE);
  return wait_semaphore(address, peer, semaphore_word(sequence, number), FOR_PROXY);
}
