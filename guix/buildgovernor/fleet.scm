;;; The service that follows remote builders, for 'guix offload'.

(define-module (buildgovernor fleet)
  #:use-module (buildgovernor package)
  #:use-module (gnu packages ssh)
  #:use-module (gnu services)
  #:use-module (gnu services base)
  #:use-module (gnu services configuration)
  #:use-module (gnu services shepherd)
  #:use-module (guix gexp)
  #:export (buildgovernor-fleet-configuration
            buildgovernor-fleet-configuration?
            buildgovernor-fleet-service-type))

(define %machines-file "/var/lib/buildgovernor-fleet/machines.scm")

(define-configuration/no-serialization buildgovernor-fleet-configuration
  (buildgovernor
   (file-like buildgovernor)
   "The buildgovernor package.")
  (openssh
   (file-like openssh-sans-x)
   "The package whose @command{ssh} reaches the builders.")
  (machines
   file-like
   "The builders, in the grammar of Nix's machines file.  Guix needs the host
key of each.")
  (offload?
   (boolean #t)
   "Whether @command{guix-daemon} offloads to them.")
  (log-file
   (string "/var/log/buildgovernor-fleet.log")
   "Where its messages go."))

(define (fleet-shepherd-services config)
  (list (shepherd-service
         (documentation "Follow the capacity of remote builders.")
         (provision '(buildgovernor-fleet))
         (requirement '(loopback user-processes))
         (start #~(make-forkexec-constructor
                   (list #$(file-append
                            (buildgovernor-fleet-configuration-buildgovernor config)
                            "/bin/buildgovernor")
                         "fleet" "serve")
                   #:environment-variables
                   (list (string-append
                          "PATH="
                          #$(buildgovernor-fleet-configuration-openssh config)
                          "/bin"))
                   #:log-file
                   #$(buildgovernor-fleet-configuration-log-file config)))
         (stop #~(make-kill-destructor)))))

(define (fleet-etc-files config)
  ;; In /etc so that 'buildgovernor fleet' shows the same builders.  The agent's
  ;; service may add to the same directory.
  `(("buildgovernor/machines"
     ,(buildgovernor-fleet-configuration-machines config))))

(define (fleet-guix-extension config)
  (guix-extension
   (build-machines
    (if (buildgovernor-fleet-configuration-offload? config)
        ;; 'guix offload' evaluates this anew for each build.
        (list #~(if (file-exists? #$%machines-file)
                    (primitive-load #$%machines-file)
                    '()))
        '()))))

(define buildgovernor-fleet-service-type
  (service-type
   (name 'buildgovernor-fleet)
   (extensions
    (list (service-extension shepherd-root-service-type fleet-shepherd-services)
          (service-extension etc-service-type fleet-etc-files)
          (service-extension guix-service-type fleet-guix-extension)
          (service-extension
           profile-service-type
           (compose list buildgovernor-fleet-configuration-buildgovernor))))
   (description "Run @command{buildgovernor fleet serve}, which tells
@command{guix offload} what each remote builder has room for.")))
