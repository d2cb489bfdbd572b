;;; Connects the guix-daemon of Guix System to the agent.

(define-module (buildgovernor daemon)
  #:use-module (buildgovernor doorbell)
  #:use-module (buildgovernor service)
  #:use-module (gnu services)
  #:use-module (gnu services base)
  #:use-module (gnu services shepherd)
  #:use-module (guix build-system trivial)
  #:use-module (guix diagnostics)
  #:use-module (guix gexp)
  #:use-module (guix i18n)
  #:use-module (guix packages)
  #:use-module (srfi srfi-1)
  #:use-module (srfi srfi-34)
  #:export (govern-guix-daemon))

(define (guix-with-launcher guix)
  "Return a package of links to GUIX, save that its guix-daemon is the launcher.
It has to be a package, since the service puts it in the system profile."
  (package
    (name "guix")
    (version (if (package? guix) (package-version guix) "0"))
    (source #f)
    (build-system trivial-build-system)
    (arguments
     (list
      #:builder
      #~(begin
          (use-modules (ice-9 ftw))

          (define (link-all-but exception from to)
            (mkdir to)
            (for-each (lambda (name)
                        (symlink (string-append from "/" name)
                                 (string-append to "/" name)))
                      (scandir from
                               (lambda (name)
                                 (not (member name
                                              (list "." ".." exception)))))))

          (link-all-but "bin" #$guix #$output)
          (link-all-but "guix-daemon" #$(file-append guix "/bin")
                        (string-append #$output "/bin"))
          (symlink #$(daemon-launcher guix)
                   (string-append #$output "/bin/guix-daemon")))))
    (propagated-inputs
     (if (package? guix) (package-propagated-inputs guix) '()))
    (native-search-paths
     (if (package? guix) (package-native-search-paths guix) '()))
    (home-page #f)
    (synopsis "Guix, with its daemon connected to buildgovernor")
    (description "This package is Guix, unchanged, with a launcher in front of
@command{guix-daemon}.")
    (license (and (package? guix) (package-license guix)))))

(define (doorbell-shepherd-services user)
  (list (shepherd-service
         (documentation "Mount buildgovernor's doorbell for guix-daemon.")
         (provision '(buildgovernor-doorbell))
         (requirement '(user-processes))
         (start #~(make-inetd-constructor
                   (list #$doorbell-mounter)
                   (list (endpoint (make-socket-address AF_UNIX
                                                        #$%doorbell-socket)
                                   #:socket-owner #$user
                                   #:socket-directory-permissions #o700))))
         (stop #~(make-inetd-destructor)))))

(define doorbell-service-type
  (service-type
   (name 'buildgovernor-doorbell)
   (extensions
    (list (service-extension shepherd-root-service-type
                             doorbell-shepherd-services)
          (service-extension buildgovernor-service-type
                             (lambda (user)
                               (if (string=? user "root") '() (list user))))))
   (description "Let the @command{guix-daemon} that runs as the given user
announce its builds to @command{buildgovernor}.")))

(define (daemon-user config)
  ;; (gnu services base) exports no accessor for this field.
  (if ((record-accessor (record-type-descriptor config) 'privileged?) config)
      "root"
      "guix-daemon"))

(define %most-build-accounts
  ;; There are only 900 IDs for system accounts.
  480)

(define* (govern-guix-daemon services #:key (build-accounts 0) (max-jobs 16))
  "Return SERVICES with their guix-daemon connected to buildgovernor, which is
added with its default configuration if the system lacks it.

A build keeps its job slot while it waits, so the daemon gets MAX-JOBS slots
unless its own options say otherwise.  It keeps its build user too, and fails
when none is free, so the users are multiplied by the slots, and are at least
BUILD-ACCOUNTS.  Where that would take too many, there are fewer slots."
  (define config
    (or (any (lambda (service)
               (and (eq? (service-kind service) guix-service-type)
                    (service-value service)))
             services)
        (raise (formatted-message
                (G_ "govern-guix-daemon: the list of services has no \
guix-service-type; give it the list that includes %base-services")))))

  (when (or (not (guix-configuration-chroot? config))
            (member "--disable-chroot"
                    (guix-configuration-extra-options config)))
    (raise (formatted-message
            (G_ "govern-guix-daemon: buildgovernor catches a build as its \
chroot is set up, but the daemon's chroot is disabled"))))

  (let* ((own (guix-configuration-build-accounts config))
         (has-users? (string=? (daemon-user config) "root"))
         (room (quotient (max build-accounts %most-build-accounts) (max own 1)))
         (slots (if has-users? (min max-jobs (max room 1)) max-jobs))
         (accounts (max build-accounts own (if has-users? (* own slots) 0))))
    (cons (service doorbell-service-type (daemon-user config))
          (modify-services services
            (guix-service-type
             config => (guix-configuration
                        (inherit config)
                        (guix (guix-with-launcher
                               (guix-configuration-guix config)))
                        (extra-options
                         (cons (format #f "--max-jobs=~a" slots)
                               (guix-configuration-extra-options config)))
                        (build-accounts accounts)))))))
