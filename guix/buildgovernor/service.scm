;;; The service that runs the agent.

(define-module (buildgovernor service)
  #:use-module (buildgovernor configuration)
  #:use-module (buildgovernor distcc)
  #:use-module (gnu services)
  #:use-module (gnu services dbus)
  #:use-module (gnu services shepherd)
  #:use-module (gnu system shadow)
  #:use-module (guix gexp)
  #:use-module (ice-9 match)
  #:use-module (srfi srfi-1)
  #:re-export (buildgovernor-allowance
               buildgovernor-configuration
               buildgovernor-device
               buildgovernor-distcc
               buildgovernor-rule)
  #:export (buildgovernor-service-type))

(define %pid-file "/run/buildgovernor.pid")

(define cgroups-shepherd-service
  ;; Not an extension of 'file-system-service-type': elogind declares the same
  ;; mount point, and a system may not declare one twice.
  (shepherd-service
   (documentation "Provide cgroup2 and its controllers to buildgovernor.")
   (provision '(buildgovernor-cgroups))
   (requirement '(file-systems))
   (one-shot? #t)
   (modules '((guix build syscalls) (ice-9 textual-ports) (srfi srfi-1)))
   (start
    (with-imported-modules '((guix build syscalls))
      #~(lambda _
          (define controllers "/sys/fs/cgroup/cgroup.controllers")

          (unless (file-exists? controllers)
            (mount "none" "/sys/fs/cgroup" "cgroup2"))

          ;; The agent never writes above its own cgroup.
          (call-with-output-file "/sys/fs/cgroup/cgroup.subtree_control"
            (lambda (port)
              (for-each (lambda (name) (format port "+~a " name))
                        (lset-intersection
                         string=?
                         '("cpu" "cpuset" "io" "memory" "pids")
                         (string-tokenize
                          (call-with-input-file controllers
                            get-string-all))))))
          #t)))))

(define bus-policy-shepherd-service
  ;; A reconfiguration does not tell the running bus of our policy, and the bus
  ;; cannot be restarted without ending every session.
  (shepherd-service
   (documentation "Make the system bus read buildgovernor's policy.")
   (provision '(buildgovernor-bus-policy))
   (requirement '(dbus-system))
   (one-shot? #t)
   (start #~(lambda _
              (false-if-exception
               (kill (call-with-input-file "/run/dbus/pid" read) SIGHUP))
              #t))))

(define (agent-shepherd-service config)
  (shepherd-service
   (documentation "Admit and confine builds by what they need.")
   (provision '(buildgovernor))
   ;; udev creates /dev/fuse.
   (requirement
    '(buildgovernor-bus-policy buildgovernor-cgroups udev user-processes))
   (start #~(make-forkexec-constructor
             (list #$(file-append
                      (buildgovernor-configuration-buildgovernor config)
                      "/bin/buildgovernor")
                   "daemon" "--pid-file" #$%pid-file)
             #:pid-file #$%pid-file
             #:pid-file-timeout 30
             #:log-file #$(buildgovernor-configuration-log-file config)
             #:resource-limits '((nofile 524288 524288))))
   (stop #~(make-kill-destructor))
   (actions
    (list (shepherd-configuration-action "/etc/buildgovernor/config.toml")
          (shepherd-action
           (name 'reload)
           (documentation "Read the configuration file again.")
           (procedure #~(lambda (running)
                          (and running
                               (begin
                                 (kill (process-id running) SIGHUP)
                                 #t)))))))))

(define (buildgovernor-shepherd-services config)
  (let ((distcc (buildgovernor-configuration-distcc config)))
    (cons* bus-policy-shepherd-service
           cgroups-shepherd-service
           (agent-shepherd-service config)
           (if distcc
               (list (distcc-shepherd-service
                      distcc (buildgovernor-configuration-buildgovernor config)))
               '()))))

(define (buildgovernor-etc-files config)
  ;; In /etc so that the running agent, and 'buildgovernor doctor', see the new
  ;; file after a reconfiguration.
  (map (match-lambda
         ((name file) (list (string-append "buildgovernor/" name) file)))
       `(("config.toml" ,(buildgovernor-configuration-file config))
         ,@(buildgovernor-fragment-files config))))

(define (buildgovernor-accounts config)
  (append
   ;; Any other group is the administrator's to declare.
   (if (string=? (buildgovernor-configuration-group config) "buildgovernor")
       (list (user-group (name "buildgovernor") (system? #t)))
       '())
   (if (buildgovernor-configuration-distcc config) %distcc-accounts '())))

(define buildgovernor-packages
  (compose list buildgovernor-configuration-buildgovernor))

(define buildgovernor-service-type
  (service-type
   (name 'buildgovernor)
   (extensions
    (list (service-extension shepherd-root-service-type
                             buildgovernor-shepherd-services)
          (service-extension etc-service-type buildgovernor-etc-files)
          (service-extension account-service-type buildgovernor-accounts)
          (service-extension dbus-root-service-type buildgovernor-packages)
          (service-extension profile-service-type buildgovernor-packages)))
   ;; Extensions name the users of unprivileged build daemons.
   (compose concatenate)
   (extend (lambda (config users)
             (buildgovernor-configuration
              (inherit config)
              (daemon-users
               (append (buildgovernor-configuration-daemon-users config)
                       users)))))
   (default-value (buildgovernor-configuration))
   (description "Run @command{buildgovernor}, which admits, confines and reports
builds by the processors, memory and devices that they need.")))
