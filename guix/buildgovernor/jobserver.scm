;;; Making a package take its jobs from the agent's jobserver.

(define-module (buildgovernor jobserver)
  #:use-module (guix gexp)
  #:use-module (guix packages)
  #:use-module (guix utils)
  #:export (use-jobserver-phase
            package-with-jobserver))

(define %wrapper
  ;; The build systems pass -j, which turns a jobserver's client off.  A call
  ;; with no count, or with 1, is meant to be serial and stays so.
  "previous=
for word; do
  shift
  case $previous$word in
    -j) previous=-j; continue ;;
    -j[2-9] | -j[1-9][0-9]*) export MAKEFLAGS=\"$MAKEFLAGS -j $jobserver\" ;;
    *) set -- \"$@\" $previous \"$word\" ;;
  esac
  previous=
done
exec \"$program\" \"$@\" $previous
")

(define use-jobserver-phase
  #~(lambda _
      (define fifo "/dev/buildgovernor/jobserver")
      (define jobserver (string-append "--jobserver-auth=fifo:" fifo))

      (define (wrap directory name)
        (let ((program (which name))
              (wrapper (string-append directory "/" name)))
          (when program
            (call-with-output-file wrapper
              (lambda (port)
                (format port "#!~a~%program=~a~%jobserver=~a~%~a"
                        (which "sh") program jobserver #$%wrapper)))
            (chmod wrapper #o755))))

      ;; On a host without the agent the package builds as it always did.
      (when (file-exists? fifo)
        (let ((directory (mkdtemp (string-append (or (getenv "TMPDIR") "/tmp")
                                                 "/jobserver-XXXXXX"))))
          (wrap directory "make")
          (wrap directory "ninja")
          (setenv "PATH" (string-append directory ":" (getenv "PATH")))
          (setenv "CARGO_MAKEFLAGS" jobserver)))))

(define (package-with-jobserver original)
  "Return a variant of ORIGINAL whose make, ninja and cargo follow the agent's
jobserver from its 'build' phase on.  This changes its store file name."
  (package
    (inherit original)
    (arguments
     (substitute-keyword-arguments (package-arguments original)
       ((#:phases phases #~%standard-phases)
        #~(modify-phases #$phases
            (add-before 'build 'use-jobserver #$use-jobserver-phase)))))))
