// Embarcadero's client library. cbindgen generates this file from crates/ffi/src.
//
// These rules hold for every function, unless its comment says otherwise:
//
// - A function returns an emb_status. After an error, emb_last_error() has the details, and the
//   function has written nothing to its outputs.
// - The library keeps no pointer that it is given. Strings are UTF-8, and end with a NUL.
// - A required pointer that is NULL gives EMB_INVALID. Every other pointer must be valid.
// - A structure of options that is all zeros, or a NULL in its place, asks for the defaults.
// - A handle can be freed before or after the handles that were made from it. A function that frees
//   a handle also takes NULL.
// - A timeout_ms of -1 waits without a limit. With 0 the call does not wait, and if it gives
//   EMB_AGAIN, the handle's descriptor becomes readable once the call is worth repeating.
// - After fork(), the child can use an emb_log and an emb_stream, and must open its own publishers,
//   readers and workers. Calls on the parent's give EMB_INVALID.

#ifndef EMBARCADERO_H
#define EMBARCADERO_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The result of a call. The numbers never change, and those from 10 are errors.
typedef enum emb_status {
  // The call has succeeded.
  EMB_OK = 0,
  // The call's timeout has passed. The call can be repeated.
  EMB_AGAIN = 1,
  // The reader has no more records.
  EMB_END = 2,
  // No server or broker can be reached.
  EMB_NO_SERVER = 10,
  // There is no such stream.
  EMB_UNKNOWN_STREAM = 11,
  // The actor is not a member of the private stream.
  EMB_NOT_A_MEMBER = 12,
  // The stream has the key from a different batch.
  EMB_IDEMPOTENCY_KEY_REUSED = 13,
  // The stream does not end with the expected record.
  EMB_SEQUENCE_MISMATCH = 14,
  // There is no such client.
  EMB_UNKNOWN_CLIENT = 15,
  // A batch was outside its session's window.
  EMB_SEQUENCE_GAP = 16,
  // The session has ended.
  EMB_SESSION_INVALIDATED = 17,
  // The same client has opened a newer session.
  EMB_FENCED = 18,
  // Batches have been declared lost.
  EMB_LOST = 19,
  // The client is banned for losing batches.
  EMB_BANNED = 20,
  // A record or a batch is over the limit.
  EMB_TOO_LARGE = 21,
  // One of the server's tables is full.
  EMB_TABLE_FULL = 22,
  // Every lane has an owner.
  EMB_NO_FREE_LANE = 23,
  // Records were overwritten before the reader got them.
  EMB_LAGGED = 24,
  // The requested records are no longer kept.
  EMB_TRIMMED = 25,
  // A batch is damaged.
  EMB_CORRUPT = 26,
  // Records that the reader has returned were not durable, and are lost.
  EMB_REWOUND = 27,
  // A stored file is damaged or missing.
  EMB_DAMAGED = 28,
  // The disk is full.
  EMB_DISK_FULL = 29,
  // There is no such cursor.
  EMB_UNKNOWN_CURSOR = 30,
  // There is no such group.
  EMB_UNKNOWN_GROUP = 31,
  // The worker no longer holds the record.
  EMB_LEASE_LOST = 32,
  // There is no such token.
  EMB_UNKNOWN_TOKEN = 33,
  // The token is missing or unknown, or does not allow the call.
  EMB_UNAUTHENTICATED = 34,
  // It is not known whether the batches were committed.
  EMB_OUTCOME_UNKNOWN = 35,
  // An argument is not valid.
  EMB_INVALID = 36,
  // The operating system has failed.
  EMB_SYSTEM = 37,
  // The library has a bug. Free the handle that the call was given.
  EMB_INTERNAL = 99,
} emb_status;

// An append that has begun. One thread at a time may use it.
typedef struct emb_append emb_append;

// Records that are committed together or not at all. One thread at a time may change a batch, and
// any number may send it. Set its stream, key and expectation before its first record or after its
// last.
typedef struct emb_batch emb_batch;

// A record that is leased to a worker. Any number of threads may read it at once.
typedef struct emb_job emb_job;

// A log. Any number of threads may use it at once.
typedef struct emb_log emb_log;

// Sends records in one session, and keeps them in the order sent. One thread at a time may use it.
typedef struct emb_publisher emb_publisher;

// Reads a log in order. One thread at a time may use it.
typedef struct emb_reader emb_reader;

// A stream of a log. Any number of threads may use it at once.
typedef struct emb_stream emb_stream;

// One of the workers that share a group's records. One thread at a time may use it.
typedef struct emb_worker emb_worker;

// Bytes, or a text without a NUL at its end. If `data` is NULL, there are none: that is a null
// value or an absent key, which is not the same as an empty one.
typedef struct emb_bytes {
  const void *data;
  size_t len;
} emb_bytes;

// One of a record's headers. The name is UTF-8, and the value may be null.
typedef struct emb_header {
  struct emb_bytes name;
  struct emb_bytes value;
} emb_header;

// What a record has beside its value. All zeros means none.
typedef struct emb_attributes {
  // The record key, which says what the record is about. It is not an idempotency key.
  struct emb_bytes record_key;
  const struct emb_header *headers;
  size_t header_count;
  bool has_timestamp;
  // The producer's own time, in nanoseconds since 1970.
  uint64_t timestamp_ns;
} emb_attributes;

// The details of an error.
typedef struct emb_error {
  // The status that the call has returned.
  enum emb_status status;
  // What has failed, and why.
  const char *message;
  // What to do about it, or an empty string.
  const char *help;
  // The stream's last record for `EMB_SEQUENCE_MISMATCH`, the first record that is kept for
  // `EMB_TRIMMED`, and the limit for `EMB_TOO_LARGE`. It is 0 if the error has no number.
  uint64_t number;
  // True if a reader goes on after this error, with the records that it can still give.
  bool reader_continues;
} emb_error;

// How to connect to brokers.
typedef struct emb_connect_options {
  // A token's secret, or NULL.
  const char *token;
  // The path of a PEM file with the only certificates to trust, or NULL for no TLS.
  const char *tls_ca;
  // Allows the token to go to another host without TLS.
  bool insecure;
  // How long connecting and managing wait for a sign of life. The default is 30 s.
  uint32_t timeout_ms;
} emb_connect_options;

// How to open a publisher.
typedef struct emb_publisher_options {
  // The client's lasting name, or NULL. Opening a name ends that name's earlier session.
  const char *client;
  // The stream for records that name no other, or NULL for the stream `default`.
  const struct emb_stream *stream;
  // Lets later batches go on after one has been refused. By default a refusal ends the session.
  bool continues_after_refusal;
  // Acknowledges a record once it is ordered, before it is on disk.
  bool skips_waiting_for_disk;
  // How long to wait for a server that is gone. The default is 30 s.
  uint32_t timeout_ms;
} emb_publisher_options;

// Where an appended batch is in the log.
typedef struct emb_receipt {
  // The batch's entry in the log.
  uint64_t global_seq;
  // The number of the batch's first record in its stream.
  uint64_t stream_seq;
  // True if nothing was appended, and these are the numbers of an earlier batch with the key.
  bool deduplicated;
} emb_receipt;

// What to read. The default is the stream `default`, from its first record that is kept to its
// current end. Set at most one of `from`, `last` and `since_ns`.
typedef struct emb_reader_options {
  // The streams to read, in the order of the log.
  const struct emb_stream *const *streams;
  size_t stream_count;
  // Also reads the streams whose names begin with this, unless it is NULL.
  const char *prefix;
  // Reads every stream that the caller may read.
  bool all;
  // Starts at the record with this position.
  uint64_t from;
  // Starts this many records before the end.
  uint64_t last;
  // Starts at the first record that was ordered at this time or later.
  uint64_t since_ns;
  // Ends with the record that has this position.
  uint64_t to;
  // The name of a cursor, or NULL. The reader starts after the cursor, if that has been saved.
  const char *cursor;
  // Waits for new records at the end of the log.
  bool follow;
  // Also reads the records that are ordered but not yet on disk.
  bool skips_waiting_for_disk;
  // Makes publishers wait rather than overwrite records that this reader has yet to read.
  bool reliable;
  // Makes the reader reliable, and lends large batches where they lie in shared memory.
  bool in_place;
  // How long to wait for a server that is gone. The default is 30 s.
  uint32_t timeout_ms;
} emb_reader_options;

// The records of one batch, borrowed from a reader or a job.
typedef struct emb_delivery {
  // The number of records, at least 1.
  size_t count;
  // The value of each record.
  const struct emb_bytes *values;
  // The attributes of each record, or NULL if no record has any.
  const struct emb_attributes *attributes;
  // The batch's entry in the log, whose order is the same for all streams.
  uint64_t global_seq;
  struct emb_bytes stream;
  // The first record's number in its stream. The other records follow it.
  uint64_t stream_seq;
  // The first record's position, for cursors. In a reader of one stream, it is `stream_seq`.
  uint64_t position;
  // The name of the client that has sent the batch, if the client has one.
  struct emb_bytes client;
  struct emb_bytes actor;
  // When the batch was ordered, in nanoseconds since 1970.
  uint64_t time_ns;
} emb_delivery;

// Which records a group has, and what happens to those that fail.
typedef struct emb_group_settings {
  // The names of the group's streams.
  const char *const *streams;
  size_t stream_count;
  // The group also has the streams whose names begin with this, unless it is NULL.
  const char *prefix;
  // How long a lease lasts. The default is 30 s.
  uint32_t ack_wait_ms;
  // After this many failures a record goes to the dead-letter stream. The default is 5.
  uint32_t max_attempts;
  // The name of the dead-letter stream. With NULL, a record is retried for ever.
  const char *dead_letter;
} emb_group_settings;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Creates an empty batch. The caller owns `*out`, and frees it with `emb_batch_free`. Any thread
// may call this.
enum emb_status emb_batch_new(struct emb_batch **out);

// Joins copies of 1 to 256 batches, each for another stream, into one that is committed whole or
// not at all. Only the whole can have a key. The caller keeps the parts, owns `*out`, and frees it
// with `emb_batch_free`. Any thread may call this.
enum emb_status emb_batch_atomic(const struct emb_batch *const *parts,
                                 size_t count,
                                 struct emb_batch **out);

// Adds a copy of a record. `attributes` may be NULL. One thread at a time may call this.
enum emb_status emb_batch_push(struct emb_batch *batch,
                               struct emb_bytes value,
                               const struct emb_attributes *attributes);

// Sends the batch to this stream, in place of the publisher's own. The caller keeps `stream`. One
// thread at a time may call this.
enum emb_status emb_batch_set_stream(struct emb_batch *batch, const struct emb_stream *stream);

// Gives the batch an idempotency key, which is a UUID or any other text. A second batch with the
// same key gets the receipt of the first, and is not appended. One thread at a time may call this.
enum emb_status emb_batch_set_key(struct emb_batch *batch, const char *key);

// Appends the batch only if its stream then ends with the record `last_seq`, where 0 means that
// the stream is empty. One thread at a time may call this.
enum emb_status emb_batch_set_expect(struct emb_batch *batch, uint64_t last_seq);

// Removes the records and all that has been set, and keeps the memory. One thread at a time may
// call this.
enum emb_status emb_batch_clear(struct emb_batch *batch);

// Frees a batch that no other thread is using.
void emb_batch_free(struct emb_batch *batch);

// Returns the last error of the calling thread, or NULL if the thread has had none. The library
// owns the result, which is valid until the thread's next error or its end.
const struct emb_error *emb_last_error(void);

// Returns a static text that describes a status. Any thread may call this.
const char *emb_status_message(int status);

// Attaches to the log in a data directory on this host, through shared memory. The caller owns
// `*out`, and frees it with `emb_log_free`. Any thread may call this.
enum emb_status emb_log_attach(const char *dir, struct emb_log **out);

// Connects to a log's brokers, given as `HOST:PORT` with commas between them. The caller owns
// `*out`, and frees it with `emb_log_free`. Any thread may call this.
enum emb_status emb_log_connect(const char *brokers,
                                const struct emb_connect_options *options,
                                struct emb_log **out);

// Frees a log that no other thread is using.
void emb_log_free(struct emb_log *log);

// Looks a stream up. The caller owns `*out`, and frees it with `emb_stream_free`. Any thread may
// call this.
enum emb_status emb_log_stream(const struct emb_log *log,
                               const char *name,
                               struct emb_stream **out);

// Creates a stream, unless it exists. Only its members can use a private stream. The caller owns
// `*out`, and frees it with `emb_stream_free`. Any thread may call this.
enum emb_status emb_log_create_stream(const struct emb_log *log,
                                      const char *name,
                                      bool is_private,
                                      struct emb_stream **out);

// Returns the number of the stream's last record when it was looked up, or 0. Any thread may call
// this.
uint64_t emb_stream_last_seq(const struct emb_stream *stream);

// Frees a stream's handle that no other thread is using. The stream stays in the log.
void emb_stream_free(struct emb_stream *stream);

// Opens a publisher. The caller owns `*out`, and frees it with `emb_publisher_close`. Any thread
// may call this.
enum emb_status emb_publisher_open(const struct emb_log *log,
                                   const struct emb_publisher_options *options,
                                   struct emb_publisher **out);

// Sends a copy of a record, and waits only for room. `emb_publisher_flush` waits for the
// acknowledgement. One thread at a time may call this.
enum emb_status emb_publisher_send(struct emb_publisher *publisher, const void *data, size_t len);

// Like `emb_publisher_send`, with attributes, which may be NULL, and with a timeout for the room.
// After `EMB_AGAIN` the record has not been sent. One thread at a time may call this.
enum emb_status emb_publisher_send_record(struct emb_publisher *publisher,
                                          struct emb_bytes value,
                                          const struct emb_attributes *attributes,
                                          int timeout_ms);

// Sends a copy of a batch, and waits only for room. After `EMB_AGAIN` the batch has not been sent.
// The caller keeps `batch`. One thread at a time may call this.
enum emb_status emb_publisher_send_batch(struct emb_publisher *publisher,
                                         const struct emb_batch *batch,
                                         int timeout_ms);

// Lends `len` bytes to write a record in, and waits for room. With an attached log the bytes are
// in shared memory, and are never copied. `*out` is valid until the same thread calls
// `emb_publisher_commit` or `emb_publisher_abandon`, which it should do soon: meanwhile the
// publisher sends nothing, its other calls fail, and none of its appends gets a result. One thread
// at a time may call this.
enum emb_status emb_publisher_claim(struct emb_publisher *publisher, size_t len, void **out);

// Sends the claimed record. Only the thread that has claimed it may call this.
enum emb_status emb_publisher_commit(struct emb_publisher *publisher);

// Ends a claim, and sends nothing. Only the thread that has made the claim may call this.
enum emb_status emb_publisher_abandon(struct emb_publisher *publisher);

// Sends a copy of a batch, and waits for its acknowledgement. `out` may be NULL. The caller keeps
// `batch`. One thread at a time may call this.
enum emb_status emb_publisher_append(struct emb_publisher *publisher,
                                     const struct emb_batch *batch,
                                     struct emb_receipt *out);

// Like `emb_publisher_append`, but never waits, so that many batches can be in flight. The caller
// owns `*out`, gets the result with `emb_append_wait`, and frees it with `emb_append_free`. One
// thread at a time may call this.
enum emb_status emb_publisher_begin_append(struct emb_publisher *publisher,
                                           const struct emb_batch *batch,
                                           struct emb_append **out);

// Waits for the result of an append, which is returned once. `out` may be NULL. The descriptor is
// the publisher's, if the publisher had one when the append began. One thread at a time may call
// this.
enum emb_status emb_append_wait(struct emb_append *append, int timeout_ms, struct emb_receipt *out);

// Frees an append that no other thread is using. If it had no result yet, its batch may or may not
// be appended.
void emb_append_free(struct emb_append *append);

// Waits until all that has been sent is acknowledged, which by default means that it is on disk.
// Fails if a batch has been refused since the last flush. One thread at a time may call this.
enum emb_status emb_publisher_flush(struct emb_publisher *publisher, int timeout_ms);

// Gives the publisher's descriptor, an eventfd, for the caller's event loop. When it is readable,
// read its 8 bytes, and then repeat the calls that gave `EMB_AGAIN`. The publisher owns it. One
// thread at a time may call this.
enum emb_status emb_publisher_descriptor(struct emb_publisher *publisher, int *out);

// Abandons any claim, flushes, and ends the session. This frees the publisher even if it fails. No
// other thread may be using the publisher.
enum emb_status emb_publisher_close(struct emb_publisher *publisher);

// Opens a reader. The caller owns `*out`, and frees it with `emb_reader_free`. Any thread may call
// this.
enum emb_status emb_reader_open(const struct emb_log *log,
                                const struct emb_reader_options *options,
                                struct emb_reader **out);

// Gives the next batch, or `EMB_END`. All that `*out` points to belongs to the reader, and is valid
// until the next call on the reader. An error ends the reader, unless its `reader_continues` is
// set. An attached reader without a descriptor can exceed the timeout, while it asks the server
// about a stream that it meets for the first time. One thread at a time may call this.
enum emb_status emb_reader_next(struct emb_reader *reader,
                                int timeout_ms,
                                struct emb_delivery *out);

// Moves the reader's cursor, durably, to the position of the last record that the caller is done
// with. This ends the loan of the last batch. After `EMB_AGAIN` the save goes on, and the same call
// gives its result. One thread at a time may call this.
enum emb_status emb_reader_save_cursor(struct emb_reader *reader,
                                       uint64_t position,
                                       int timeout_ms);

// Gives the reader's descriptor, an eventfd, for the caller's event loop. When it is readable, read
// its 8 bytes, and then call `emb_reader_next` with a timeout of 0 until that gives `EMB_AGAIN`.
// The reader owns the descriptor. One thread at a time may call this.
enum emb_status emb_reader_descriptor(struct emb_reader *reader, int *out);

// Frees a reader that no other thread is using.
void emb_reader_free(struct emb_reader *reader);

// Creates a group, unless it exists with the same settings. Any thread may call this.
enum emb_status emb_log_create_group(const struct emb_log *log,
                                     const char *name,
                                     const struct emb_group_settings *settings);

// Deletes a group, and leaves its streams as they are. Any thread may call this.
enum emb_status emb_log_delete_group(const struct emb_log *log, const char *name);

// Joins a group. The caller owns `*out`, and frees it with `emb_worker_close`. Any thread may call
// this.
enum emb_status emb_worker_open(const struct emb_log *log,
                                const char *group,
                                struct emb_worker **out);

// Leases up to `capacity` records, writes them to `jobs`, and writes their number to `*count`. The
// caller owns each job, and frees it with `emb_job_free`. Records can still arrive after
// `EMB_AGAIN`, and their leases run while they wait for the next call. One thread at a time may
// call this.
enum emb_status emb_worker_next(struct emb_worker *worker,
                                int timeout_ms,
                                struct emb_job **jobs,
                                size_t capacity,
                                size_t *count);

// Describes the job's record as a batch of one. All that `*out` points to belongs to the job. Any
// thread may call this.
enum emb_status emb_job_record(const struct emb_job *job, struct emb_delivery *out);

// Returns one more than the number of times that the record has failed. Any thread may call this.
uint32_t emb_job_attempt(const struct emb_job *job);

// Makes a part for `emb_batch_atomic` that acknowledges the record. The atomic batch fails with
// `EMB_LEASE_LOST` unless the worker still holds the record. The caller owns `*out`, and frees it
// with `emb_batch_free`. Any thread may call this.
enum emb_status emb_job_acknowledgement(const struct emb_job *job, struct emb_batch **out);

// Frees a job that no other thread is using. Unless it has been acknowledged, its record is
// delivered again when its lease ends.
void emb_job_free(struct emb_job *job);

// Says that the record is done, without waiting. The caller keeps `job`. One thread at a time may
// call this.
enum emb_status emb_worker_acknowledge(struct emb_worker *worker, const struct emb_job *job);

// Counts a failure, without waiting. The record is delivered again after `delay_ms`, or with -1
// after a delay that grows with its failures. `reason` may be NULL, and goes into any dead letter.
// The caller keeps `job`. One thread at a time may call this.
enum emb_status emb_worker_reject(struct emb_worker *worker,
                                  const struct emb_job *job,
                                  int delay_ms,
                                  const char *reason);

// Starts the record's lease anew, without waiting. The caller keeps `job`. One thread at a time may
// call this.
enum emb_status emb_worker_extend(struct emb_worker *worker, const struct emb_job *job);

// Waits until the worker's acknowledgements are on disk. After `EMB_LEASE_LOST` some records are
// delivered again, and the worker can go on. One thread at a time may call this.
enum emb_status emb_worker_flush(struct emb_worker *worker, int timeout_ms);

// Gives the worker's descriptor, an eventfd, for the caller's event loop. When it is readable, read
// its 8 bytes, and then repeat the calls that gave `EMB_AGAIN`. The worker owns it. One thread at a
// time may call this.
enum emb_status emb_worker_descriptor(struct emb_worker *worker, int *out);

// Flushes, and leaves the group. This frees the worker even if it fails. No other thread may be
// using the worker.
enum emb_status emb_worker_close(struct emb_worker *worker);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* EMBARCADERO_H */
