;;; Folds services into an operating system, as 'guix system' does.

(define-module (folding)
  #:use-module (gnu)
  #:use-module (gnu services shepherd)
  #:export (system-services
            folded-value
            shepherd-services))

(define (system-services services)
  "Return all the services of a system that has SERVICES."
  (operating-system-services
   (operating-system
     (host-name "guest")
     (bootloader (bootloader-configuration (bootloader grub-bootloader)))
     (file-systems (cons (file-system
                           (device "/dev/vda")
                           (mount-point "/")
                           (type "ext4"))
                         %base-file-systems))
     (services services))))

(define (folded-value services type)
  (service-value (fold-services services #:target-type type)))

(define (shepherd-services services)
  "Return the Shepherd services of SERVICES, whose graph must be valid."
  (let ((all (shepherd-configuration-services
              (folded-value services shepherd-root-service-type))))
    (assert-valid-graph all)
    all))
