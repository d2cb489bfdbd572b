;;; What can be known of the package and the service without running them.

(use-modules (buildgovernor configuration)
             (buildgovernor daemon)
             (buildgovernor fleet)
             (buildgovernor package)
             (buildgovernor service)
             (folding)
             (gnu)
             (gnu services dbus)
             (gnu services desktop)
             (gnu services shepherd)
             (guix diagnostics)
             (guix packages)
             (guix profiles)
             (ice-9 exceptions)
             (ice-9 regex)
             (ice-9 textual-ports)
             (srfi srfi-1)
             (srfi srfi-64))

(define (message-of thunk)
  (guard (error ((formatted-message? error)
                 (apply format #f (formatted-message-string error)
                        (formatted-message-arguments error)))
                ((exception-with-message? error) (exception-message error)))
    (thunk)
    "no error"))

(define-syntax-rule (test-refusal expected exp)
  (let ((message (message-of (lambda () exp))))
    (test-assert (format #f "~s is in ~s" expected message)
      (string-contains message expected))))

(define-syntax-rule (toml field ...)
  (buildgovernor-configuration->toml (buildgovernor-configuration field ...)))

(define (test-system name user-services)
  (define services (system-services (govern-guix-daemon user-services)))

  (test-group name
    (test-equal "Shepherd services"
      '()
      (lset-difference eq?
                       '(buildgovernor buildgovernor-doorbell dbus-system)
                       (map shepherd-service-canonical-name
                            (shepherd-services services))))
    (test-assert "bus policy"
      (memq buildgovernor
            ((@@ (gnu services dbus) dbus-configuration-services)
             (folded-value services dbus-root-service-type))))
    (test-assert "group"
      (find (lambda (account)
              (and (user-group? account)
                   (string=? (user-group-name account) "buildgovernor")))
            (folded-value services account-service-type)))
    (test-equal "build users"
      160
      (guix-configuration-build-accounts
       (folded-value services guix-service-type)))
    (test-equal "job slots"
      "--max-jobs=16"
      (car (guix-configuration-extra-options
            (folded-value services guix-service-type))))
    (test-equal "one guix and the agent in the profile"
      '("buildgovernor" "guix")
      (sort (filter (lambda (name) (member name '("buildgovernor" "guix")))
                    (map manifest-entry-name
                         (manifest-entries
                          (packages->manifest
                           (delete-duplicates
                            (folded-value services profile-service-type)
                            eq?)))))
            string<?))))

(test-begin "buildgovernor")

(test-equal "the package has every crate of Cargo.lock"
  (length (list-matches "\nchecksum = "
                        (call-with-input-file
                            (string-append (dirname (car (command-line)))
                                           "/../../Cargo.lock")
                          get-string-all)))
  (count (compose origin? cadr) (package-inputs buildgovernor)))

(test-equal "its build can find SQLite"
  '()
  (lset-difference string=?
                   '("pkg-config" "sqlite")
                   (map car (package-direct-inputs buildgovernor))))

;; A stock daemon has one slot, and so serves a client for each build user.
(test-equal "as many clients as before have a build user for each slot"
  '((320 "--max-jobs=16") (400 "--max-jobs=4") (600 "--max-jobs=1"))
  (map (lambda (accounts)
         (let* ((stock (service guix-service-type
                                (guix-configuration (build-accounts accounts))))
                (config (service-value
                         (last (govern-guix-daemon (list stock))))))
           (cons (guix-configuration-build-accounts config)
                 (guix-configuration-extra-options config))))
       '(20 100 600)))

(test-system "without elogind" %base-services)
(test-system "with elogind" (cons (service elogind-service-type) %base-services))

(test-group "with distcc"
  (let* ((stand-in (plain-file "stand-in" ""))
         (config (buildgovernor-configuration
                  (distcc (buildgovernor-distcc (distcc stand-in)
                                                (toolchain stand-in)
                                                (compilers (list stand-in))))))
         (services (system-services
                    (cons (service buildgovernor-service-type config)
                          %base-services))))
    (test-assert "Shepherd service"
      (memq 'distccd (map shepherd-service-canonical-name
                          (shepherd-services services))))
    (test-assert "its user may acquire"
      (string-contains (buildgovernor-configuration->toml config)
                       "\"acquire_users\" = [\"distcc\"]"))))

(test-group "as a dispatcher"
  (let* ((config (buildgovernor-fleet-configuration
                  (machines (plain-file "machines" "ssh://big"))))
         (services (system-services
                    (cons (service buildgovernor-fleet-service-type config)
                          %base-services))))
    (test-assert "Shepherd service"
      (memq 'buildgovernor-fleet
            (map shepherd-service-canonical-name (shepherd-services services))))
    (test-equal "no machine until the file is there"
      '(())
      (map (compose primitive-eval gexp->approximate-sexp)
           (guix-configuration-build-machines
            (folded-value services guix-service-type))))))

(test-equal "text stays text"
  "\"devices\" = { \"gpu\" = { \"shared\" = [\"/dev/a \\\"b\\\"\"] } }
\"rule\" = [{ \"name\" = \"a\\\\b\\u000a[c]\", \"needs\" = [\"mem=1\"] }]
\"acquire_group\" = \"domain users\"
\"cgroup\" = \"/\"
\"when_stopped\" = \"open\"
\"groups\" = [\"test\", \"bench\"]
"
  (toml (devices (list (buildgovernor-device (name "gpu")
                                             (shared '("/dev/a \"b\"")))))
        (rules (list (buildgovernor-rule (name "a\\b\n[c]")
                                         (needs '("mem=1")))))
        (group "domain users")
        (extra-settings '((groups . #("test" "bench"))))))

(test-equal "what is false or empty is written where it says something"
  '("\"rule\" = [{ \"name\" = \"a\", \"restart\" = false }]"
    "\"users\" = { \"*\" = { \"limit\" = [\"mem=8\"], \"max_builds\" = 2 }, \
\"ci\" = { \"limit\" = [] } }"
    "\"unix_groups\" = { \"staff\" = { \"weight\" = 3 } }")
  (take (string-split
         (toml (rules (list (buildgovernor-rule (name "a") (restart? #f))))
               (users (list (buildgovernor-allowance (name "*")
                                                     (limit '("mem=8"))
                                                     (max-builds 2))
                            (buildgovernor-allowance (name "ci") (limit '()))))
               (unix-groups (list (buildgovernor-allowance (name "staff")
                                                           (weight 3)))))
         #\newline)
        3))

(test-refusal "field 'limit'"
              (buildgovernor-allowance (name "ci") (limit '("mem=0"))))
(test-refusal "field 'fragments'"
              (toml (fragments `(("../a" ,(plain-file "a" ""))))))
(test-refusal "field 'features'" (toml (features '("mem=0"))))
(test-refusal "field 'features'" (toml (features "mem=4")))
(test-refusal "field 'when-stopped'" (toml (when-stopped 'ajar)))
(test-refusal "field 'shared'"
              (buildgovernor-device (name "gpu") (shared '("kfd"))))
(test-refusal "'gpu' has no node"
              (toml (devices (list (buildgovernor-device (name "gpu"))))))
(test-refusal "has no 'name' or 'feature'"
              (toml (rules (list (buildgovernor-rule (needs '("mem=1")))))))
(test-refusal "'features' has a field of its own"
              (toml (extra-settings '((features . #("kvm"))))))
(test-refusal "has no guix-service-type" (govern-guix-daemon '()))
(test-refusal "chroot is disabled"
              (govern-guix-daemon
               (list (service guix-service-type
                              (guix-configuration (chroot? #f))))))

(define failures (test-runner-fail-count (test-runner-current)))
(test-end "buildgovernor")
(exit (zero? failures))
