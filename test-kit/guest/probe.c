/* What the tests need of a build and busybox cannot do. Linked statically, to run in a sandbox. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fanotify.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static int must(int result, const char *what) {
    if (result < 0)
        err(1, "%s", what);
    return result;
}

static int open_node(const char *path) { return must(open(path, O_RDWR | O_NOCTTY), path); }

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int connect_to(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strncpy(address.sun_path, path, sizeof address.sun_path - 1);
    int stream = must(socket(AF_UNIX, SOCK_STREAM, 0), "socket");
    must(connect(stream, (struct sockaddr *)&address, sizeof address), path);
    return stream;
}

/* ask SOCKET LINE: sends the line, and prints what one read gives. */
static void ask(char **arguments) {
    int stream = connect_to(arguments[0]);
    char answer[64];
    must(dprintf(stream, "%s\r\n", arguments[1]), "write");
    printf("%.*s", must(read(stream, answer, sizeof answer), "read"), answer);
}

/* unread FIFO: prints how many bytes are in it. */
static void unread(char **arguments) {
    int count;
    must(ioctl(open_node(arguments[0]), FIONREAD, &count), "FIONREAD");
    printf("%d\n", count);
}

/* obey SOCKET: becomes a shell that reads the test's commands, and answers on descriptor 3. */
static void obey(char **arguments) {
    int test = connect_to(arguments[0]);
    must(dup2(test, 0), "dup2");
    must(dup2(test, 3), "dup2");
    execl("/opt/vm-tests/tools/sh", "sh", NULL);
    err(1, "sh");
}

/* allocate MIB: touches that much memory. */
static void allocate(char **arguments) {
    size_t size = (size_t)atoi(arguments[0]) << 20;
    volatile char *memory =
        mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        err(1, "mmap");
    for (size_t offset = 0; offset < size; offset += 4096)
        memory[offset] = 1;
}

/* work MIB MIB_PER_SECOND SECONDS: grows at that rate at most, then uses that much CPU time. */
static void work(char **arguments) {
    double start = now();
    for (int size = 0; size < atoi(arguments[0]); size += 4) {
        allocate((char *[]){"4"});
        double ahead = size / atof(arguments[1]) - (now() - start);
        if (ahead > 0)
            usleep(ahead * 1e6);
        /* Time spent frozen is not made up for. */
        else
            start -= ahead;
    }
    clock_t end = clock() + atof(arguments[2]) * CLOCKS_PER_SEC;
    while (clock() < end)
        for (volatile int i = 0; i < 1000000; i++) {}
}

/* hold MIB: leaves a process behind that has that much memory, and prints its pid. */
static void hold(char **arguments) {
    int ready[2];
    char byte;
    must(pipe(ready), "pipe");
    pid_t holder = must(fork(), "fork");
    if (holder == 0) {
        allocate(arguments);
        must(write(ready[1], "", 1), "write");
        closefrom(0);
        pause();
    }
    close(ready[1]);
    if (read(ready[0], &byte, 1) != 1)
        errx(1, "the holder died");
    printf("%d\n", holder);
}

/* spin PROCESSES SECONDS: tries to use every core, and prints how many it got. */
static void spin(char **arguments) {
    cpu_set_t every_core;
    memset(&every_core, 0xff, sizeof every_core);
    must(sched_setaffinity(0, sizeof every_core, &every_core), "sched_setaffinity");
    double start = now(), end = start + atof(arguments[1]);
    for (int left = atoi(arguments[0]); left > 0; left--) {
        if (must(fork(), "fork") == 0) {
            while (now() < end)
                for (volatile int i = 0; i < 100000; i++) {}
            _exit(0);
        }
    }
    while (wait(NULL) > 0) {}
    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    double used = usage.ru_utime.tv_sec + usage.ru_stime.tv_sec +
                  (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
    printf("%.2f\n", used / (now() - start));
}

static void end_well(int number) { _exit(number != SIGUSR1); }

/* linger NAME: succeeds on SIGUSR1, and is listed as "Linger NAME" once it is ready for that. */
static void linger(char **arguments) {
    signal(SIGUSR1, end_well);
    arguments[-1][0] = 'L';
    for (;;)
        pause();
}

static void *sleep_for_good(void *unused) {
    pause();
    return unused;
}

static void *look_for_good(void *path) {
    for (struct stat found;;)
        stat(path, &found);
    return path;
}

static void start_threads(int count, void *(*work)(void *), void *argument) {
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 16);
    for (pthread_t thread; count > 0; count--)
        if (pthread_create(&thread, &small, work, argument) != 0)
            errx(1, "cannot start a thread");
}

/* threads COUNT: has that many at once. */
static void threads(char **arguments) { start_threads(atoi(arguments[0]), sleep_for_good, NULL); }

/* flood PATH THREADS: each looks at the path, over and over. */
static void flood(char **arguments) {
    start_threads(atoi(arguments[1]), look_for_good, arguments[0]);
    pause();
}

/* count-looks PATH SECONDS: prints how often it could look at the path in that time. */
static void count_looks(char **arguments) {
    struct stat found;
    int count = 0;
    for (double end = now() + atof(arguments[1]); now() < end; count++)
        must(stat(arguments[0], &found), arguments[0]);
    printf("%d\n", count);
}

/* bomb: every process forks until it cannot. */
static void bomb(char **arguments) {
    (void)arguments;
    while (fork() >= 0) {}
    pause();
}

/* watch-writes MOUNTS: logs the pid and the path for each file that is closed after writing. */
static void watch_writes(char **arguments) {
    int events = must(fanotify_init(FAN_CLASS_NOTIF, O_RDONLY), "fanotify_init");
    for (char *mount = strtok(arguments[0], " "); mount; mount = strtok(NULL, " "))
        must(fanotify_mark(events, FAN_MARK_ADD | FAN_MARK_MOUNT, FAN_CLOSE_WRITE, AT_FDCWD, mount), mount);
    fputs("watching\n", stderr);
    for (struct fanotify_event_metadata event;;) {
        /* The kernel cannot open a file whose cgroup has gone. */
        if (read(events, &event, sizeof event) < 0)
            continue;
        char link[32], path[512] = {0};
        snprintf(link, sizeof link, "/proc/self/fd/%d", event.fd);
        must(readlink(link, path, sizeof path - 1), link);
        fprintf(stderr, "%d %s\n", event.pid, path);
        close(event.fd);
    }
}

/* open NODE */
static void open_only(char **arguments) { open_node(arguments[0]); }

/* read NODE: prints what one read gives, and does not try again after EINTR as busybox would. */
static void read_once(char **arguments) {
    char text[64];
    int length = must(read(open_node(arguments[0]), text, sizeof text), "read");
    printf("%.*s", length, text);
}

/* open-nonblocking NODE */
static void open_nonblocking(char **arguments) {
    must(open(arguments[0], O_RDWR | O_NOCTTY | O_NONBLOCK), arguments[0]);
}

/* poll DESCRIPTOR MILLISECONDS: says whether it became readable. */
static void poll_input(char **arguments) {
    struct pollfd input = {.fd = atoi(arguments[0]), .events = POLLIN};
    must(poll(&input, 1, atoi(arguments[1])), "poll");
    puts(input.revents & POLLIN ? "readable" : "quiet");
}

/* kvm NODE: creates a virtual machine. */
static void kvm(char **arguments) {
    must(ioctl(open_node(arguments[0]), KVM_CREATE_VM, 0), "KVM_CREATE_VM");
    puts("created a VM");
}

static void *make_vm(void *arguments) {
    kvm(arguments);
    pause();
    return NULL;
}

/* keep-vm NODE: creates one from a second thread, and never ends. */
static void keep_vm(char **arguments) {
    pthread_t maker;
    pthread_create(&maker, NULL, make_vm, arguments);
    pause();
}

/* time-kvm NODE CALLS: prints the seconds that one cheap ioctl takes. */
static void time_kvm(char **arguments) {
    int node = open_node(arguments[0]), calls = atoi(arguments[1]);
    double start = now();
    for (int i = 0; i < calls; i++)
        must(ioctl(node, KVM_GET_API_VERSION, 0), "KVM_GET_API_VERSION");
    printf("%g\n", (now() - start) / calls);
}

/* drm NODE: prints the name of the driver behind it. */
static void drm(char **arguments) {
    char name[64] = {0};
    /* DRM_IOCTL_VERSION's argument, whose header libc does not ship everywhere. */
    struct version {
        int major, minor, patch;
        struct {
            size_t length;
            char *text;
        } name, date, description;
    } version = {.name = {sizeof name - 1, name}};
    must(ioctl(open_node(arguments[0]), _IOWR('d', 0, struct version), &version), "DRM version");
    puts(name);
}

/* time-echo NODE BYTES ROUNDS: prints the seconds until a block written to a terminal is back. */
static void time_echo(char **arguments) {
    static char block[1 << 16];
    int node = open_node(arguments[0]), rounds = atoi(arguments[2]);
    size_t size = atoi(arguments[1]);
    if (size > sizeof block)
        errx(2, "at most %zu bytes", sizeof block);
    double start = now();
    for (int i = 0; i < rounds; i++) {
        for (size_t sent = 0; sent < size;)
            sent += must(write(node, block, size - sent), "write");
        for (size_t received = 0; received < size;)
            received += must(read(node, block, size - received), "read");
    }
    printf("%g\n", (now() - start) / rounds);
}

static const struct {
    const char *name;
    int argument_count;
    void (*run)(char **arguments);
} commands[] = {
    {"watch-writes", 1, watch_writes},
    {"ask", 2, ask},           {"linger", 1, linger},
    {"threads", 1, threads},   {"flood", 2, flood},
    {"bomb", 0, bomb},         {"count-looks", 2, count_looks},
    {"unread", 1, unread},     {"work", 3, work},
    {"obey", 1, obey},         {"allocate", 1, allocate},
    {"hold", 1, hold},         {"spin", 2, spin},
    {"open", 1, open_only},    {"open-nonblocking", 1, open_nonblocking},
    {"poll", 2, poll_input},   {"kvm", 1, kvm},
    {"time-kvm", 2, time_kvm}, {"drm", 1, drm},
    {"keep-vm", 1, keep_vm},   {"time-echo", 3, time_echo},
    {"read", 1, read_once},
};

int main(int argc, char **argv) {
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (argc == commands[i].argument_count + 2 && strcmp(argv[1], commands[i].name) == 0) {
            commands[i].run(argv + 2);
            return 0;
        }
    }
    errx(2, "no such command, or the wrong number of arguments");
}
