;;; Usage: guile render-shepherd.scm DIRECTORY
;;;
;;; Writes what Guix System would run with each kind of daemon: shepherd.scm
;;; and etc/buildgovernor, in DIRECTORY/Root and in DIRECTORY/Rootless.

(use-modules (buildgovernor daemon)
             (buildgovernor service)
             (folding)
             (gnu)
             (gnu packages base)
             (gnu services shepherd)
             (guix build utils)
             (ice-9 match)
             (lower)
             (srfi srfi-1))

(define %under-test
  '(buildgovernor buildgovernor-bus-policy buildgovernor-cgroups
                  buildgovernor-doorbell distccd guix-daemon))

(define %distcc
  ;; Any package stands for the guest's own.
  (buildgovernor-distcc (distcc hello)
                        (toolchain hello)
                        (compilers (list (file-append hello "/bin/tcc")))))

(define (services privileged?)
  (system-services
   (govern-guix-daemon
    (cons (service buildgovernor-service-type
                   (buildgovernor-configuration
                    (features '("cpu=2" "mem=256M"))
                    (fragments `(("more" ,(plain-file "more.toml"
                                                      "features = 'mem=512M'"))))
                    (users (list (buildgovernor-allowance
                                  (name "root")
                                  (limit '("cpu=2")))))
                    (distcc %distcc)
                    (rules (list (buildgovernor-rule
                                  (name "ruled-*")
                                  (needs '("mem=64M")))
                                 (buildgovernor-rule
                                  (name "a \"quoted\" \\ näme\n*")
                                  (needs '("cpu=1")))))))
          (modify-services %base-services
            (guix-service-type
             config => (guix-configuration
                        (inherit config)
                        (use-substitutes? #f)
                        (privileged? privileged?))))))))

(define (render directory services)
  (define tested
    (filter (lambda (service)
              (memq (shepherd-service-canonical-name service) %under-test))
            (shepherd-services services)))

  ;; The guest has already done their work.
  (define stubs
    (map (lambda (name) (shepherd-service (provision (list name))))
         (lset-difference eq?
                          (delete-duplicates
                           (append-map shepherd-service-requirement tested))
                          %under-test)))

  (mkdir-p directory)
  (for-each (match-lambda
              ((name file)
               (when (string-prefix? "buildgovernor/" name)
                 (let ((copy (string-append directory "/etc/" name)))
                   (mkdir-p (dirname copy))
                   (copy-file (lower-into directory file) copy)))))
            (folded-value services etc-service-type))
  (call-with-output-file (string-append directory "/shepherd.scm")
    (lambda (port)
      (write `(register-services
               (map primitive-load
                    ',(lower-into directory
                                  (map shepherd-service-file
                                       (append stubs tested)))))
             port))))

(match (command-line)
  ((_ directory)
   (render (string-append directory "/Root") (services #t))
   (render (string-append directory "/Rootless") (services #f))))
