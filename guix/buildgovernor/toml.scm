;;; Writes the part of TOML that the agent's configuration uses.

(define-module (buildgovernor toml)
  #:use-module (ice-9 format)
  #:use-module (ice-9 match)
  #:use-module (srfi srfi-1)
  #:export (toml-table?
            table->toml))

;;; A table is an association list with symbols or strings as keys.
;;; A value is a string, an integer, a Boolean, a vector of values, or a table.

(define (toml-value? value)
  (or (string? value)
      (exact-integer? value)
      (boolean? value)
      (and (vector? value) (every toml-value? (vector->list value)))
      (toml-table? value)))

(define (toml-table? value)
  (and (list? value)
       (every (match-lambda
                (((or (? symbol?) (? string?)) . (? toml-value?)) #t)
                (_ #f))
              value)))

(define (string->toml text)
  (define (escape char)
    (cond ((memv char '(#\" #\\)) (string #\\ char))
          ((char-set-contains? char-set:iso-control char)
           (format #f "\\u~4,'0x" (char->integer char)))
          (else (string char))))

  (string-append "\"" (string-concatenate (map escape (string->list text)))
                 "\""))

(define entry->toml
  (match-lambda
    ((key . value)
     (string-append (if (symbol? key)
                        (string->toml (symbol->string key))
                        (string->toml key))
                    " = " (value->toml value)))))

(define value->toml
  (match-lambda
    (#t "true")
    (#f "false")
    ((? string? text) (string->toml text))
    ((? exact-integer? number) (number->string number))
    (#(items ...) (format #f "[~{~a~^, ~}]" (map value->toml items)))
    ((entries ...) (format #f "{ ~{~a~^, ~} }" (map entry->toml entries)))))

(define (table->toml table)
  "Return TABLE as a TOML document, with one line for each of its keys."
  (format #f "~{~a~%~}" (map entry->toml table)))
