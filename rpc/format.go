package rpc

import (
	"encoding/json/v2"
	"fmt"
	"reflect"
	"strings"
)

// A Codec converts messages that hold pointers to bytes and back. It is given a message that
// is a pointer as it is, and any other by its address. It must be safe for concurrent use.
type Codec struct {
	// Name identifies the encoding. Both ends of a call must have the same.
	Name string
	// Marshal returns the encoding of v, and does not use that slice again.
	Marshal func(v any) ([]byte, error)
	// Unmarshal decodes data into v. It must not retain data.
	Unmarshal func(data []byte, v any) error
}

// JSON returns a codec on encoding/json/v2.
func JSON() Codec {
	return Codec{
		Name:      "json",
		Marshal:   func(v any) ([]byte, error) { return json.Marshal(v) },
		Unmarshal: func(data []byte, v any) error { return json.Unmarshal(data, v) },
	}
}

// format is how the messages of one type travel.
type format struct {
	kind formatKind
	// elementSize is that of a slice's elements.
	elementSize int
	codec       Codec
	// pointee is set if the type is a pointer that a codec decodes into.
	pointee reflect.Type
	// description is equal for types that are interchangeable.
	description string
}

type formatKind uint8

const (
	valueFormat formatKind = iota
	sliceFormat
	stringFormat
	bufferFormat
	codecFormat
)

// isPooled reports whether received bytes can be in a Buffer, which is so unless the decoded message refers to them.
func (f *format) isPooled() bool { return f.kind != sliceFormat && f.kind != stringFormat }

func selectFormat(t reflect.Type, codec Codec) (format, error) {
	const bytesDescription = "[]uint8"
	switch {
	case t == reflect.TypeFor[*Buffer]():
		return format{kind: bufferFormat, description: bytesDescription}, nil
	case t.Kind() == reflect.String:
		return format{kind: stringFormat, description: bytesDescription}, nil
	case t.Kind() == reflect.Slice && t.Elem().Size() > 0:
		if layout, isPlain := describeLayout(t.Elem()); isPlain {
			return format{kind: sliceFormat, elementSize: int(t.Elem().Size()), description: "[]" + layout}, nil
		}
	default:
		if layout, isPlain := describeLayout(t); isPlain {
			return format{kind: valueFormat, description: layout}, nil
		}
	}
	if codec.Marshal == nil || codec.Unmarshal == nil {
		return format{}, fmt.Errorf("the type %v cannot travel as its bytes, and needs WithCodec with Marshal and Unmarshal", t)
	}
	f := format{kind: codecFormat, codec: codec, description: "codec " + codec.Name}
	if t.Kind() == reflect.Pointer {
		f.pointee = t.Elem()
	}
	return f, nil
}

// describeLayout returns the layout of t, and whether it is free of pointers. It has
// the names of fields, since to exchange two fields of one type changes the meaning of the bytes.
func describeLayout(t reflect.Type) (layout string, isPlain bool) {
	switch kind := t.Kind(); kind {
	case reflect.Array:
		layout, isPlain = describeLayout(t.Elem())
		return fmt.Sprintf("[%d]%s", t.Len(), layout), isPlain
	case reflect.Struct:
		var fields []string
		for field := range t.Fields() {
			layout, isPlain = describeLayout(field.Type)
			if !isPlain {
				return "", false
			}
			fields = append(fields, field.Name+" "+layout)
		}
		return "struct{" + strings.Join(fields, "; ") + "}", true
	default:
		return kind.String(), kind >= reflect.Bool && kind <= reflect.Complex128
	}
}

// marshal takes its own copy of message, so that only this format makes the caller's escape to the heap.
func marshal[T any](f *format, message T) (payload, error) {
	var v any = &message
	if f.pointee != nil {
		v = message
	}
	data, err := f.codec.Marshal(v)
	return payload{bytes: data}, err
}

func unmarshal[T any](f *format, data []byte) (T, error) {
	var message T
	var v any = &message
	if f.pointee != nil {
		reflect.ValueOf(v).Elem().Set(reflect.New(f.pointee))
		v = message
	}
	err := f.codec.Unmarshal(data, v)
	return message, err
}
