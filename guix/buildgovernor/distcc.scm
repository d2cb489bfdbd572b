;;; A distccd whose every compile takes a grant.  Guix has no service for it.

(define-module (buildgovernor distcc)
  #:use-module (gnu packages admin)
  #:use-module (gnu services configuration)
  #:use-module (gnu services shepherd)
  #:use-module (gnu system shadow)
  #:use-module (guix gexp)
  #:use-module (srfi srfi-1)
  #:export (buildgovernor-distcc
            buildgovernor-distcc?

            %distcc-user
            %distcc-accounts
            distcc-shepherd-service))

(define %distcc-user "distcc")

(define (compilers? value)
  (and (pair? value) (every file-like? value)))

(define-configuration/no-serialization buildgovernor-distcc
  (distcc
   file-like
   "The distcc package.")
  (compilers
   compilers
   "The programs that clients may use, such as @code{(file-append gcc-toolchain
\"/bin/gcc\")}.  A client asks for one by its full file name, or for the first
of a name by that name.")
  (toolchain
   file-like
   "The package whose @file{bin} is the compilers' @env{PATH}.  It needs an
assembler.")
  (allow
   (list-of-strings '("127.0.0.1"))
   "The networks that may connect.  They can run any code as the user
@code{distcc}.")
  (extra-options
   (list-of-strings '())
   "Further options for @command{distccd}."))

(define %distcc-accounts
  (list (user-group (name %distcc-user) (system? #t))
        (user-account (name %distcc-user)
                      (group %distcc-user)
                      (system? #t)
                      (home-directory "/var/empty")
                      (shell (file-append shadow "/sbin/nologin")))))

(define (distcc-shepherd-service config buildgovernor)
  (define wrappers
    (computed-file
     "buildgovernor-distcc"
     #~(begin
         (mkdir #$output)
         (setenv "PATH"
                 #$(file-append (buildgovernor-distcc-toolchain config) "/bin"))
         (unless (zero? (with-output-to-file
                            (string-append #$output "/environment")
                          (lambda ()
                            (system* #$(file-append buildgovernor
                                                    "/bin/buildgovernor")
                                     "distcc-wrappers" #$output
                                     #$@(buildgovernor-distcc-compilers
                                         config)))))
           (exit 1)))))

  (shepherd-service
   (documentation "Compile for distcc clients, under buildgovernor.")
   (provision '(distccd))
   (requirement '(buildgovernor loopback user-processes))
   (modules (cons '(ice-9 textual-ports) %default-modules))
   (start #~(make-forkexec-constructor
             (list #$(file-append (buildgovernor-distcc-distcc config)
                                  "/bin/distccd")
                   "--daemon" "--no-detach"
                   ;; Otherwise it exits for want of /usr/lib/distcc.  It still
                   ;; runs only what is on our list.
                   "--enable-tcp-insecure"
                   #$@(append-map (lambda (network) (list "--allow" network))
                                  (buildgovernor-distcc-allow config))
                   #$@(buildgovernor-distcc-extra-options config))
             #:user #$%distcc-user
             #:group #$%distcc-user
             #:environment-variables
             (string-tokenize
              (call-with-input-file #$(file-append wrappers "/environment")
                get-string-all))))
   (stop #~(make-kill-destructor))))
