/* dirty NAME: prints what a process inherits, and then changes all of it. Like `probe linger`, it
 * is then listed as "Dirty NAME" and succeeds on SIGUSR1. With the NAME "filtered", it also makes
 * changes that cannot be undone, and with "connected" it leaves a port in use. */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <mqueue.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/msg.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#define MUST(call) must(call, #call)

static int must(int result, const char *what) {
    if (result < 0)
        err(1, "%s", what);
    return result;
}

static void print_lines(const char *path, const char *start) {
    char line[256];
    FILE *file = fopen(path, "r");
    if (!file)
        err(1, "%s", path);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, start, strlen(start)) == 0)
            fputs(line, stdout);
    fclose(file);
}

static void describe(void) {
    const char *fields[] = {"Umask", "SigPnd", "ShdPnd", "SigBlk", "SigIgn", "Threads", "Cpus_allowed"};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++)
        print_lines("/proc/self/status", fields[i]);
    print_lines("/proc/self/limits", "");
    struct itimerval timer;
    MUST(getitimer(ITIMER_REAL, &timer));
    printf("timer %ld, nice %d, personality %x\n", timer.it_value.tv_sec, nice(0), personality(-1));
    for (int number = 0; number < 64; number++) {
        struct stat file;
        int flags = fcntl(number, F_GETFL) & (O_ACCMODE | O_APPEND | O_NONBLOCK);
        if (fstat(number, &file) == 0)
            printf("%d: type %o, flags %o\n", number, file.st_mode & S_IFMT, flags);
    }
    fflush(stdout);
}

static void end_well(int number) { _exit(number != SIGUSR1); }

static void *sleep_for_good(void *unused) {
    for (;;)
        pause();
    return unused;
}

static void change_process(void) {
    pthread_t thread;
    sigset_t blocked;
    cpu_set_t one_core = {{1}};
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR2);
    MUST(sigprocmask(SIG_BLOCK, &blocked, NULL));
    MUST(kill(getpid(), SIGUSR2));
    signal(SIGHUP, SIG_IGN);
    signal(SIGCHLD, SIG_IGN);
    alarm(3600);
    umask(0777);
    MUST(nice(3));
    MUST(personality(UNAME26));
    MUST(sched_setaffinity(0, sizeof one_core, &one_core));
    MUST(-pthread_create(&thread, NULL, sleep_for_good, NULL));
    MUST(chdir("/proc"));
    MUST(open("/", O_PATH));
    MUST(dup2(1, 0));
    MUST(dup2(1, 2));
    MUST(setrlimit(RLIMIT_NOFILE, &(struct rlimit){2, 2}));
    MUST(setrlimit(RLIMIT_AS, &(struct rlimit){1, 1}));
}

/* Each fails if an earlier try has left its own. */
static void make_objects(void) {
    MUST(shmget(1, 4096, IPC_CREAT | IPC_EXCL));
    MUST(semget(1, 1, IPC_CREAT | IPC_EXCL));
    MUST(msgget(1, IPC_CREAT | IPC_EXCL));
    MUST(mq_open("/queue", O_CREAT | O_EXCL, 0, NULL));
}

static void connect_to_itself(void) {
    struct sockaddr_in address = {AF_INET, htons(4000), {htonl(INADDR_LOOPBACK)}, {0}};
    int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);
    MUST(bind(server, (struct sockaddr *)&address, sizeof address));
    MUST(listen(server, 1));
    MUST(connect(client, (struct sockaddr *)&address, sizeof address));
    close(MUST(accept(server, NULL, NULL)));
}

static void filter(void) {
    struct sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    MUST(unshare(CLONE_NEWUSER));
    MUST(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &allow}));
}

int main(int argc, char **argv) {
    static volatile char ballast[32 << 20];
    if (argc != 2)
        errx(2, "give it a name");
    describe();
    for (size_t offset = 0; offset < sizeof ballast; offset += 4096)
        ballast[offset] = 1;
    make_objects();
    if (strcmp(argv[1], "filtered") == 0)
        filter();
    if (strcmp(argv[1], "connected") == 0)
        connect_to_itself();
    signal(SIGUSR1, end_well);
    change_process();
    strrchr(argv[0], 'd')[0] = 'D';
    sleep_for_good(NULL);
}
