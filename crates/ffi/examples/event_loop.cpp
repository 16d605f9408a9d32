// One thread polls a worker and a reader. The worker turns each request into a reply exactly once,
// and the reader prints the replies.
// Usage: event_loop HOST:PORT
#include <embarcadero.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

namespace {

emb_status check(emb_status status) {
    if (status > EMB_END) throw std::runtime_error(emb_last_error()->message);
    return status;
}

struct Free {
    void operator()(emb_log *handle) const { emb_log_free(handle); }
    void operator()(emb_stream *handle) const { emb_stream_free(handle); }
    void operator()(emb_batch *handle) const { emb_batch_free(handle); }
    void operator()(emb_reader *handle) const { emb_reader_free(handle); }
    void operator()(emb_job *handle) const { emb_job_free(handle); }
    void operator()(emb_publisher *handle) const { emb_publisher_close(handle); }
    void operator()(emb_worker *handle) const { emb_worker_close(handle); }
};

template <class T> using Owned = std::unique_ptr<T, Free>;

// Calls a function whose last argument receives a new handle.
template <class T, class Function, class... Arguments>
Owned<T> make(Function function, Arguments... arguments) {
    T *handle = nullptr;
    check(function(arguments..., &handle));
    return Owned<T>(handle);
}

std::string_view view(emb_bytes bytes) { return {static_cast<const char *>(bytes.data), bytes.len}; }

// The reply and the acknowledgement are committed together or not at all.
void reply_to(const emb_job *job, const emb_stream *replies, emb_publisher *publisher) {
    emb_delivery request;
    check(emb_job_record(job, &request));
    std::string text = "done: " + std::string(view(request.values[0]));
    auto reply = make<emb_batch>(emb_batch_new);
    check(emb_batch_set_stream(reply.get(), replies));
    check(emb_batch_push(reply.get(), {text.data(), text.size()}, nullptr));
    auto acknowledgement = make<emb_batch>(emb_job_acknowledgement, job);
    const emb_batch *parts[] = {reply.get(), acknowledgement.get()};
    auto both = make<emb_batch>(emb_batch_atomic, parts, 2);
    check(emb_publisher_send_batch(publisher, both.get(), -1));
}

void run(const char *brokers) {
    auto log = make<emb_log>(emb_log_connect, brokers, nullptr);
    auto requests = make<emb_stream>(emb_log_create_stream, log.get(), "requests", false);
    auto replies = make<emb_stream>(emb_log_create_stream, log.get(), "replies", false);
    const char *names[] = {"requests"};
    emb_group_settings group = {};
    group.streams = names;
    group.stream_count = 1;
    check(emb_log_create_group(log.get(), "repliers", &group));

    const emb_stream *streams[] = {replies.get()};
    emb_reader_options reading = {};
    reading.streams = streams;
    reading.stream_count = 1;
    reading.from = emb_stream_last_seq(replies.get()) + 1;
    reading.follow = true;
    auto reader = make<emb_reader>(emb_reader_open, log.get(), &reading);
    auto worker = make<emb_worker>(emb_worker_open, log.get(), "repliers");
    emb_publisher_options publishing = {};
    publishing.stream = requests.get();
    auto publisher = make<emb_publisher>(emb_publisher_open, log.get(), &publishing);

    int unanswered = 0;
    for (std::string_view request : {"price ACME", "price GLOBEX", "price INITECH"}) {
        check(emb_publisher_send(publisher.get(), request.data(), request.size()));
        unanswered++;
    }

    pollfd descriptors[] = {{-1, POLLIN, 0}, {-1, POLLIN, 0}};
    check(emb_worker_descriptor(worker.get(), &descriptors[0].fd));
    check(emb_reader_descriptor(reader.get(), &descriptors[1].fd));
    while (unanswered > 0) {
        poll(descriptors, 2, -1);
        eventfd_t wakeups;
        if (eventfd_read(descriptors[0].fd, &wakeups) == 0) {
            emb_job *job;
            size_t count;
            while (check(emb_worker_next(worker.get(), 0, &job, 1, &count)) == EMB_OK) {
                reply_to(Owned<emb_job>(job).get(), replies.get(), publisher.get());
            }
        }
        if (eventfd_read(descriptors[1].fd, &wakeups) == 0) {
            emb_delivery batch;
            while (check(emb_reader_next(reader.get(), 0, &batch)) == EMB_OK) {
                for (size_t i = 0; i < batch.count; i++, unanswered--) {
                    std::cout << view(batch.values[i]) << '\n';
                }
            }
        }
    }
    check(emb_publisher_flush(publisher.get(), -1));
}

} // namespace

int main(int argc, char **argv) {
    if (argc != 2) {
        std::cerr << "usage: event_loop HOST:PORT\n";
        return 2;
    }
    try {
        run(argv[1]);
    } catch (const std::exception &error) {
        std::cerr << "error: " << error.what() << '\n';
        return 1;
    }
}
