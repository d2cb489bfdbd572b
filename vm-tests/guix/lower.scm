;;; Turns gexps into code and files without the store.
;;;
;;; Guix would first build Guile and the packages from source, which a guest
;;; with no network cannot.  Here programs run on the guest's own Guile, which
;;; has Guix's modules, and packages are the guest's own.

(define-module (lower)
  #:use-module (guix build-system)
  #:use-module (guix gexp)
  #:use-module (guix packages)
  #:use-module (guix utils)
  #:use-module (ice-9 match)
  #:export (lower-into))

(define (lower-into directory thing)
  "Return THING with each file-like object in it replaced by the name of a file
that is made under DIRECTORY."
  (define (fresh-file name)
    (string-append (mkdtemp (string-append directory "/XXXXXX")) "/" name))

  (define (make-file name make)
    (let ((file (fresh-file name)))
      (chmod (dirname file) #o755)
      (make file)
      file))

  (define (build name exp)
    (make-file name (lambda (output)
                      (eval (lower exp output) (make-fresh-user-module)))))

  (define (write-file name mode text)
    (make-file name (lambda (file)
                      (call-with-output-file file
                        (lambda (port) (display text port))
                        #:encoding "UTF-8")
                      (chmod file mode))))

  (define (lower-package package)
    (match (list (package-name package)
                 (build-system-name (package-build-system package)))
      (("buildgovernor" 'cargo)
       (make-file "buildgovernor"
                  (lambda (output)
                    (mkdir output)
                    (symlink "/opt/vm-tests/product"
                             (string-append output "/bin")))))
      (("guix" 'trivial)
       (build "guix" (cadr (memq #:builder (package-arguments package)))))
      (_ "/usr")))

  (define made (make-hash-table))

  (define (lower-file file)
    (match file
      ((? plain-file?)
       (write-file (plain-file-name file) #o644 (plain-file-content file)))
      ((? scheme-file?)
       (write-file (scheme-file-name file) #o644
                   (object->string (lower (scheme-file-gexp file)))))
      ((? program-file?)
       (write-file (program-file-name file) #o755
                   (format #f "#!/usr/bin/guile --no-auto-compile~%!#~%~s"
                           (lower (program-file-gexp file)))))
      ((? computed-file?)
       (build (computed-file-name file) (computed-file-gexp file)))
      ((? package?) (lower-package file))
      ((? file-append?)
       (apply string-append (lower (file-append-base file))
              (file-append-suffix file)))
      ((? (@@ (guix gexp) system-binding?))
       (lower (((@@ (guix gexp) system-binding-proc) file)
               (%current-system) #f)))))

  (define* (lower thing #:optional output)
    (cond ((gexp? thing)
           (apply ((@@ (guix gexp) gexp-proc) thing)
                  (map (lambda (reference)
                         (if (gexp-input? reference)
                             (lower (gexp-input-thing reference) output)
                             output))
                       ((@@ (guix gexp) gexp-references) thing))))
          ((gexp-input? thing) (lower (gexp-input-thing thing) output))
          ((list? thing) (map (lambda (item) (lower item output)) thing))
          ((file-like? thing)
           (or (hashq-ref made thing)
               (hashq-set! made thing (lower-file thing))))
          (else thing)))

  (lower thing))
