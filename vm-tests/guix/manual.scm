;;; Usage: guile manual.scm FILE
;;;
;;; Evaluates the manual's examples, and prints how many gave a value.  They
;;; leave out most of an operating system, so only its services are taken.

(use-modules (gnu)
             (guix channels)
             (ice-9 match))

(call-with-input-file (cadr (command-line))
  (lambda (port)
    (let loop ((count 0))
      (match (read port)
        ((? eof-object?) (display count))
        ((and form ('use-modules _ ...)) (primitive-eval form) (loop count))
        ((or ('operating-system ('services form)) form)
         (primitive-eval form)
         (loop (+ count 1)))))))
