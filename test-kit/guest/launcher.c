/* Usage: launcher NAME NEEDS BUILDER ARGUMENT...
 *
 * Stands in for Lix. The sandbox's first process executes a helper, which has the daemon's root and
 * environment. That helper rings, enters the sandbox, and only then executes the builder. */
#define _GNU_SOURCE
#include <err.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define MUST(call) do { if ((call) < 0) err(1, "%s", #call); } while (0)

static void bind_here(const char *source, const char *target) {
  struct stat found;
  MUST(lstat(source, &found));
  MUST(S_ISDIR(found.st_mode) ? mkdir(target, 0755) : mknod(target, S_IFREG | 0644, 0));
  MUST(mount(source, target, NULL, MS_BIND | MS_REC, NULL));
}

static void launch_builder(const char *root, const char *needs, char **builder) {
  MUST(mount(NULL, "/", NULL, MS_PRIVATE | MS_REC, NULL));
  MUST(mount(root, root, NULL, MS_BIND, NULL));
  MUST(chdir(root));
  MUST(mkdir("dev", 0755) | mkdir("opt", 0755) | mkdir("srv", 0755) | mkdir("old", 0755));
  bind_here("/run/buildgovernor/gate/doorbell", "dev/buildgovernor");
  bind_here("/dev/null", "dev/null");
  bind_here("/opt/vm-tests", "opt/vm-tests");
  bind_here("/srv/vm-tests", "srv/vm-tests");
  MUST(unshare(CLONE_NEWNS) | unshare(CLONE_NEWCGROUP));
  MUST(syscall(SYS_pivot_root, ".", "old"));
  MUST(chroot("."));
  MUST(umount2("old", MNT_DETACH));
  MUST(setuid(65534));
  char *environment[] = {NULL, NULL};
  MUST(asprintf(environment, "requiredSystemFeatures=%s", needs));
  MUST(execve(builder[0], builder, environment));
}

int main(int count, char **words) {
  if (count < 4) errx(2, "usage: launcher NAME NEEDS BUILDER ARGUMENT...");
  if (getpid() == 1) launch_builder(getenv("ROOT"), words[2], words + 3);

  char *root;
  MUST(asprintf(&root, "/tmp/%d-%s.drv.chroot", getpid(), words[1]));
  MUST(mkdir(root, 0755) | setenv("ROOT", root, 1));
  MUST(setenv("requiredSystemFeatures", "mem:64M", 1));
  long child = syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC | SIGCHLD, 0, 0, 0, 0);
  MUST(child);
  if (child == 0) MUST(execv("/proc/self/exe", words));
  int status;
  MUST(wait(&status));
  return status != 0;
}
