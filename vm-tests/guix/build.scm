;;; Usage: guile build.scm FEATURES PROPERTY SCRIPT NAME...
;;;
;;; One client of guix-daemon, which builds a derivation of each NAME at once.
;;; They run SCRIPT in busybox, with the tests' probe on the path.  They may be
;;; offloaded only if OFFLOAD is set.

(use-modules (guix derivations)
             (guix store)
             (ice-9 ftw)
             (ice-9 match)
             (srfi srfi-1))

(match (command-line)
  ((_ features property script names ...)
   (with-store store
     ;; Adding them again would take a second.
     (define tools
       (or (find (lambda (item)
                   (and (string-suffix? "-tools" item) (valid-path? store item)))
                 (map (lambda (name) (string-append "/gnu/store/" name))
                      (scandir "/gnu/store")))
           (add-to-store store "tools" #t "sha256" "/opt/vm-tests/tools"
                         #:select? (lambda (file stat)
                                     (eq? (stat:type stat) 'regular)))))

     (define (derivation-named name)
       (derivation store name (string-append tools "/busybox")
                   (list "sh" "-ec" (string-append script "\n: >$out"))
                   #:sources (list tools)
                   #:env-vars `(("PATH" . ,tools)
                                ("requiredSystemFeatures" . ,features)
                                ("unique" . ,(or (getenv "UNIQUE")
                                                 (number->string (getpid)))))
                   #:properties (if (string-null? property)
                                    '()
                                    `((buildgovernor . ,property)))))

     (setvbuf (current-error-port) 'none)
     (set-build-options store
                        #:use-substitutes? #f
                        #:keep-going? #t
                        ;; The hook would only decline, and takes long to start.
                        #:offload? (->bool (getenv "OFFLOAD"))
                        #:max-build-jobs (length names))
     (build-derivations store (map derivation-named names)))))
