;;; Prints a script that runs the phase which 'package-with-jobserver' adds, and then its arguments.

(use-modules (buildgovernor jobserver)
             (gnu packages base)
             (guix gexp)
             (guix packages))

(define phases
  (cadr (memq #:phases (package-arguments (package-with-jobserver hello)))))

(for-each write
          `((use-modules (guix build utils))
            (define %standard-phases
              `((set-paths . ,(const #t))
                (build . ,(lambda _ (apply invoke (cdr (command-line)))))))
            (for-each (lambda (phase) ((cdr phase)))
                      ,(gexp->approximate-sexp phases))))
