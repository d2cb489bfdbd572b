;;; The two programs that put the agent's doorbell in front of guix-daemon.
;;;
;;; Every sandbox looks at /dev/full while it is set up.  With the agent's FUSE
;;; node bound there, in the daemon's mount namespace alone, that tells the
;;; agent of the build.  '--chroot-directory' would be the plain way, but in
;;; Guix 1.5.0 any use of it fails every build.
;;;
;;; The unprivileged daemon has dropped root before any code of ours runs, so
;;; the launcher asks a root service to do the mount, through a socket that only
;;; the daemon's user can reach.

(define-module (buildgovernor doorbell)
  #:use-module (guix gexp)
  #:export (%doorbell-socket
            doorbell-mounter
            daemon-launcher))

(define %doorbell-socket "/run/buildgovernor-doorbell/socket")

(define doorbell-mounter
  ;; Runs as root, inetd-style, and answers "mounted" or why it could not.
  (program-file
   "buildgovernor-mount-doorbell"
   (with-imported-modules '((guix build syscalls))
     #~(begin
         (use-modules (guix build syscalls)
                      (system foreign))

         ;; These calls have the same numbers on x86_64 and aarch64.
         (define SYS_open_tree 428)
         (define SYS_move_mount 429)
         (define AT_FDCWD -100)
         (define OPEN_TREE_CLONE 1)
         (define MOVE_MOUNT_F_EMPTY_PATH 4)
         (define MS_SLAVE (ash 1 19))

         (define (syscall number . arguments)
           (define call
             (pointer->procedure
              long (dynamic-func "syscall" (dynamic-link))
              (cons long (map (lambda (argument)
                                (if (string? argument) '* long))
                              arguments))
              #:return-errno? #t))

           (call-with-values
               (lambda ()
                 (apply call number
                        (map (lambda (argument)
                               (if (string? argument)
                                   (string->pointer argument)
                                   argument))
                             arguments)))
             (lambda (result errno)
               (when (negative? result)
                 (throw 'system-error "syscall" "~A" (list (strerror errno))
                        (list errno)))
               result)))

         (define (peer-pid)
           ;; Guile returns the first member of 'struct ucred'.
           (define SO_PEERCRED 17)
           (getsockopt (current-input-port) SOL_SOCKET SO_PEERCRED))

         (define (mount-doorbell pid)
           (define namespace
             (open-fdes (format #f "/proc/~a/ns/mnt" pid) O_RDONLY))
           (define node "/run/buildgovernor/gate/full")

           (when (= (stat:ino (stat namespace))
                    (stat:ino (stat "/proc/self/ns/mnt")))
             (throw 'system-error "mount-doorbell" "~A"
                    '("the daemon has no mount namespace of its own")
                    (list EINVAL)))

           ;; Fail here, rather than in every build, if the gate is dead.
           (stat node)

           ;; Take the node along: the gate may be younger than the namespace.
           (let ((tree (syscall SYS_open_tree AT_FDCWD node OPEN_TREE_CLONE)))
             ;; 'setns' refuses while Guile's other threads share our root.
             (unshare CLONE_NEWNS)
             (setns namespace CLONE_NEWNS)
             (mount "none" "/dev" "none" MS_SLAVE)
             (syscall SYS_move_mount tree "" AT_FDCWD "/dev/full"
                      MOVE_MOUNT_F_EMPTY_PATH)))

         (catch 'system-error
           (lambda ()
             (mount-doorbell (peer-pid))
             (display "mounted\n"))
           (lambda (key procedure message arguments . _)
             (format #t "~a~%" (apply format #f message arguments))))))))

(define (daemon-launcher guix)
  "Return a program that gets the doorbell mounted and then becomes the
guix-daemon of GUIX.  Without an agent it still does, after a while: a broken
agent must not keep the system from being reconfigured."
  (program-file
   "guix-daemon"
   (with-imported-modules '((guix build syscalls))
     #~(begin
         (use-modules (guix build syscalls)
                      (ice-9 rdelim))

         (define arguments (cdr (command-line)))

         (define daemon #$(file-append guix "/bin/guix-daemon"))

         ;; At boot, the daemon's first client may come before the agent is up.
         (define deadline (+ (current-time) 15))

         (define (ask)
           (let* ((port (socket AF_UNIX SOCK_STREAM 0))
                  (answer
                   (catch 'system-error
                     (lambda ()
                       (connect port AF_UNIX #$%doorbell-socket)
                       (if (null? (car (select (list port) '() '() 15)))
                           "no answer"
                           (read-line port)))
                     (lambda error
                       (strerror (system-error-errno error))))))
             (close-port port)
             answer))

         (define (without-our-slots words)
           ;; 'govern-guix-daemon' puts its count before any of the host's own.
           (cond ((null? words) words)
                 ((string-prefix? "--max-jobs=" (car words)) (cdr words))
                 (else (cons (car words) (without-our-slots (cdr words))))))

         (define (request-doorbell)
           (let ((answer (ask)))
             (cond ((equal? answer "mounted"))
                   ((< (current-time) deadline)
                    (usleep 500000)
                    (request-doorbell))
                   (else
                    (format (current-error-port)
                            "buildgovernor: builds are NOT governed (~a); \
start buildgovernor, then run 'herd restart guix-daemon'~%"
                            answer)
                    (force-output (current-error-port))
                    (set! arguments (without-our-slots arguments))))))

         ;; This file is also in the system profile, where anyone may run it.
         (unless (or (member "--help" (command-line))
                     (member "--version" (command-line)))
           ;; The unprivileged daemon is given a namespace by its own service.
           (when (zero? (getuid))
             (unshare CLONE_NEWNS))
           (request-doorbell))
         (apply execl daemon daemon arguments)))))
